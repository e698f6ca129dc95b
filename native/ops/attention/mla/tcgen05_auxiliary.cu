// What runs before and after CUTLASS's MLA kernel.
#include <cuda_runtime.h>

#include <cutlass/device_kernel.h>
#include <kernel/sm100_fmha_mla_reduction.hpp>

#include "fatkernels/ptx/variants.h"
#include "ops/attention/mla/tcgen05_params.h"

namespace fatattn::kernels {

// A block for each request, and a thread for each head.
__global__ void __launch_bounds__(kTcgen05Heads)
    mla_prepare_requests(const __grid_constant__ Tcgen05Params params) {
  const auto& [problem, split, config] = params;
  const SplitRequest request = problem.request(int32_t(blockIdx.x));
  const int32_t splits = filled_splits(request.keys, split.split_count(Tiles(problem, request)));
  if (threadIdx.x == 0) {
    config.lengths[request.index] = request.keys;
    config.splits[request.index] = splits;
    config.reduced_lengths[request.index] = fk::max(request.keys, 1);
    config.reduced_splits[request.index] = fk::max(splits, 1);
  }
  if (request.keys == 0) {
    const RowTarget target(problem, request, 0, threadIdx.x, -kInfinity);
    for (int channel = 0; channel < kLatentDim; channel += 4)
      target.write(problem, {}, channel, {0, 0, 0, 0});
  } else if (problem.page_table) {
    const int32_t page_size = int32_t(problem.page_size), last = (request.keys - 1) / page_size;
    for (int32_t entry = threadIdx.x; entry < round_up(request.keys, kTcgen05Keys) / page_size;
         entry += kTcgen05Heads) {
      config.table[request.index * config.table_width + entry] =
          fk::min(problem.page_table.low_word(fk::min(entry, last), request.index),
                  uint32_t(problem.pages - 1));
    }
  }
}

int prepare_requests(const Tcgen05Params& params, void* stream) {
  const cudaLaunchConfig_t launch{unsigned(params.problem.batch),    kTcgen05Heads, 0,
                                  static_cast<cudaStream_t>(stream), nullptr,       0};
  return cudaLaunchKernelEx(&launch, mla_prepare_requests, params);
}

// The partial outputs are followed by their LSEs.
template <class Element>
int reduce_splits_as(const Tcgen05Params& params, void* stream) {
  using Kernel =
      cutlass::fmha::kernel::Sm100FmhaMlaReductionKernel<Element, float, float, kTcgen05Heads,
                                                         kLatentDim, kMostTcgen05Splits>;
  const auto& [problem, split, config] = params;
  typename Kernel::Params arguments;
  arguments.ptr_oaccum = split.partials;
  arguments.ptr_lseaccum =
      split.partials + problem.batch * split.parts.value() * kTcgen05Heads * kLatentDim;
  arguments.ptr_o = reinterpret_cast<Element*>(problem.out.data);
  arguments.ptr_lse = reinterpret_cast<float*>(problem.lse.data);
  arguments.num_batches = int(problem.batch);
  arguments.split_kv = split.parts.value();
  arguments.ptr_seq = config.reduced_lengths;
  arguments.ptr_split_kv = config.reduced_splits;
  arguments.tile_shape_s = kTcgen05Keys;
  const cudaLaunchConfig_t launch{Kernel::get_grid_shape(arguments),
                                  Kernel::get_block_shape(),
                                  0,
                                  static_cast<cudaStream_t>(stream),
                                  nullptr,
                                  0};
  return cudaLaunchKernelEx(&launch, cutlass::device_kernel<Kernel>, arguments);
}

int reduce_splits(const Tcgen05Params& params, void* stream) {
  return params.problem.q.layout.format == Type::kBf16
             ? reduce_splits_as<cutlass::bfloat16_t>(params, stream)
             : reduce_splits_as<cutlass::half_t>(params, stream);
}

FK_GROUP(mla_tcgen05_aids) {
  return listed_variants<by_host<prepare_requests>, by_host<reduce_splits>>();
}

}  // namespace fatattn::kernels
