// Launches CUTLASS's warp-specialised MLA kernel. tcgen05_params.h says what must run before it.
#pragma once

#include <cuda_runtime.h>

#include <cutlass/device_kernel.h>
#include <kernel/sm100_fmha_mla_tma_warpspecialized.hpp>

#include "ops/attention/mla/tcgen05_params.h"

// For any other target, CUTLASS compiles a stub that only prints an error.
#if defined(__CUDA_ARCH__) && !defined(CUTLASS_ARCH_MMA_SM100F_ENABLED) && \
    !defined(CUTLASS_ARCH_MMA_SM100A_ENABLED)
#error "CUTLASS's MLA kernel must be compiled for sm_100f or sm_100a."
#endif

namespace fatattn::kernels {

template <class Element, bool kGathers>
int launch_tcgen05(const Tcgen05Params& params, void* stream) {
  using namespace cute;
  using namespace cutlass::fmha::kernel;
  using Kernel = Sm100FmhaMlaKernelTmaWarpspecialized<
      Shape<Int<kTcgen05Heads>, Int<kTcgen05Keys>, Shape<Int<kLatentDim>, Int<kRopeDim>>>, Element,
      float, Element, float, Sm100MlaIndividualTileScheduler, kGathers>;
  const auto& [problem, split, config] = params;
  const auto describe = [](const Tcgen05Array& array, Element*& data,
                           typename Kernel::TensorStride& strides) {
    data = reinterpret_cast<Element*>(array.data);
    strides = {array.row_stride, _1{}, array.outer_stride};
  };

  typename Kernel::Arguments arguments{};
  arguments.problem_shape = {{}, int(problem.max_keys), {}, int(problem.batch)};
  auto& inputs = arguments.mainloop;
  inputs.softmax_scale = problem.scale;
  describe(config.q, inputs.ptr_q_latent, inputs.stride_q_latent);
  describe(config.q_rope, inputs.ptr_q_rope, inputs.stride_q_rope);
  describe(config.cache, inputs.ptr_c_latent, inputs.stride_c_latent);
  describe(config.k_rope, inputs.ptr_k_rope, inputs.stride_k_rope);
  inputs.ptr_seq = config.lengths;
  if (problem.page_table) {
    inputs.ptr_page_table = config.table;
    inputs.stride_page_table = {_1{}, config.table_width};
    inputs.page_count = int(problem.pages);
    inputs.page_size = int(problem.page_size);
  }
  auto& results = arguments.epilogue;
  describe({problem.out.data, kLatentDim, kTcgen05Heads * kLatentDim}, results.ptr_o,
           results.stride_o);
  results.ptr_lse =
      problem.lse.data ? reinterpret_cast<float*>(problem.lse.data) : config.spare_lse;
  results.stride_lse = {_1{}, kTcgen05Heads};
  arguments.hw_info.sm_count = config.multiprocessors;
  arguments.split_kv = split.parts.value();
  arguments.ptr_split_kv = config.splits;
  const typename Kernel::Params kernel_params =
      Kernel::to_underlying_arguments(arguments, split.partials);

  // CUTLASS's own launcher grants the shared memory only on the first device that it meets.
  const auto kernel = cutlass::device_kernel<Kernel>;
  if (const auto error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                              Kernel::SharedStorageSize)) {
    return error;
  }
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t launch{Kernel::get_grid_shape(kernel_params),
                                  Kernel::get_block_shape(),
                                  Kernel::SharedStorageSize,
                                  static_cast<cudaStream_t>(stream),
                                  &cluster,
                                  1};
  return cudaLaunchKernelEx(&launch, kernel, kernel_params);
}

template <bool kGathers>
Variants tcgen05_variants() {
  return listed_variants<by_host<launch_tcgen05<cutlass::half_t, kGathers>>,
                         by_host<launch_tcgen05<cutlass::bfloat16_t, kGathers>>>();
}

}  // namespace fatattn::kernels
