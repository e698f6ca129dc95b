// Prefill on Hopper: persistent blocks of one producer warpgroup and some consumers.
#pragma once

#include "fatkernels/ptx/variants.h"
#include "ops/attention/prefill/consumer.cuh"
#include "ops/attention/prefill/producer.cuh"

namespace fatattn::kernels {

using namespace prefill;

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    prefill_wgmma(const __grid_constant__ WgmmaParams params) {
  auto& header = Config::header();
  const int warp = warp_id();
  if (threadIdx.x == 0) {
    for (auto& ring : header.tiles)
      ring.init(Config::kGathers ? Config::kFeedWarps * Barrier::kArrivalsOfStoringWarp : 1,
                Config::kConsumerWarps);
    header.items.init(1, Config::kConsumerWarps + kWarpgroupWarps);
    header.queries.init(Config::kQueryWarps * Barrier::kArrivalsOfStoringWarp,
                        Config::kConsumerWarps);
    header.edge_landed.init(1);
    if (!Config::kGathers) {
      prefetch_tensor_map(&params.k);
      prefetch_tensor_map(&params.v);
    }
  }
  if (params.tiled.shape.pads_keys) {
    clear_shared(Config::queries(0, 0).data,
                 int(Config::values(0).data - Config::queries(0, 0).data));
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

}  // namespace fatattn::kernels
