// Prefill on Hopper: persistent blocks of one producer warpgroup and some consumers.
#pragma once

#include "fatkernels/ptx/variants.h"
#include "ops/attention/prefill/consumer.cuh"
#include "ops/attention/prefill/producer.cuh"

namespace fatattn::kernels {

using namespace prefill;

template <class Traits>
__global__ void __launch_bounds__(Traits::kThreads, 1)
    prefill_wgmma(const __grid_constant__ WgmmaParams params) {
  if (Traits::kGathers && is_needless(params.common.config)) return;
  auto& header = Traits::header();
  const int warp = warp_id();
  if (threadIdx.x == 0) {
    for (auto& pipeline : header.tiles)
      pipeline.init(Traits::kGathers ? Traits::kLoaderWarps * kWarpSize : 1,
                    Traits::kConsumerWarps);
    header.items.init(1, Traits::kConsumerWarps + kWarpgroupWarps);
    header.queries.init(Traits::kQueryWarps * Barrier::kArrivalsOfStoringWarp,
                        Traits::kConsumerWarps);
    header.edge_landed.init(1);
    header.surveyed.init(Traits::kConsumerWarps * kWarpSize);
    if (Traits::kIsPaired) {
      for (Mailbox& mailbox : header.score_mailboxes) mailbox.init();
      header.item_mailbox.init();
    }
    if (!Traits::kGathers) {
      prefetch_tensor_map(&params.k);
      prefetch_tensor_map(&params.v);
    }
  }
  if (params.common.config.pads_keys) {
    clear_shared(Traits::queries(0, 0).data,
                 int(Traits::values(0).data - Traits::queries(0, 0).data));
  }
  fence_async_access();
  __syncthreads();
  if (Traits::kIsPaired) {
    announce_to_cluster();
    wait_for_cluster();
  }

  if (warp < kWarpgroupWarps) {
    lower_registers_to<Traits::kProducerRegisters>();
    Producer<Traits>(params, warp).run();
  } else {
    raise_registers_to<Traits::kConsumerRegisters>();
    wait_for_previous_kernel();
    let_next_kernel_start();
    Consumer<Traits>(params.common, warp - kWarpgroupWarps).run();
  }
}

}  // namespace fatattn::kernels
