// Prefill on Hopper: persistent blocks of one producer warpgroup and some consumers.
#include <utility>

#include "kernels/prefill/consumer.cuh"
#include "kernels/prefill/producer.cuh"

namespace fatattn::kernels {

using namespace prefill;

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1) prefill_wgmma(const __grid_constant__ WgmmaParams params) {
  auto& header = Config::header();
  const int warp = warp_id();
  if (threadIdx.x == 0) {
    for (auto& ring : header.tiles) ring.init(Config::kGathers ? Config::kFeedWarps * kWarpSize : 1, Config::kConsumerWarps);
    header.items.init(1, Config::kConsumerWarps + kWarpgroupWarps);
    header.queries.init(Config::kQueryWarps * kWarpSize, Config::kConsumerWarps);
    header.edge_landed.init(1);
    if (!Config::kGathers) {
      prefetch_tensor_map(&params.k);
      prefetch_tensor_map(&params.v);
    }
  }
  if (params.tiled.shape.pads_keys) {
    clear_shared(Config::queries(0, 0).data, int(Config::values(0).data - Config::queries(0, 0).data));
  }
  fence_async_access();
  __syncthreads();

  if (warp < kWarpgroupWarps) {
    lower_registers_to<Config::kProducerRegisters>();
    Producer<Config>(params, warp).run();
  } else {
    raise_registers_to<Config::kConsumerRegisters>();
    wait_for_previous_kernel();
    let_next_kernel_start();
    Consumer<Config>(params.tiled, warp - kWarpgroupWarps).run();
  }
}

template <int kIndex>
constexpr int kBuilt = kIndex >= 20 ? kIndex / 4 * 4 + 1 : kIndex < 4 ? kIndex % 2 : kIndex;

template <int... kIndices>
const void* wgmma_kernel(int index, std::integer_sequence<int, kIndices...>) {
  const void* const kernels[] = {
      reinterpret_cast<const void*>(prefill_wgmma<WgmmaConfig<kIndices / 4, kBuilt<kIndices> % 2, kBuilt<kIndices> / 2 % 2>>)...};
  return kernels[index];
}

const void* prefill_wgmma_kernel(int variant) {
#ifdef ONLY
  return reinterpret_cast<const void*>(prefill_wgmma<WgmmaConfig<ONLY / 2, true, ONLY % 2>>);
#else
  return wgmma_kernel(variant, std::make_integer_sequence<int, 4 * std::extent_v<decltype(kPrefillWgmmaVariants)>>());
#endif
}

}  // namespace fatattn::kernels
