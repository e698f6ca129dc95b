// The delta rule with a gate for each head, on Hopper. stage.cuh has the algebra.
#include "fatkernels/ptx/variants.h"
#include "ops/kda/chunked/hopper/prepare.cuh"
#include "ops/kda/chunked/hopper/recur.cuh"
#include "ops/kda/chunked/segments.cuh"

namespace fatattn::kernels::kda::hopper {

// One or two recurring warpgroups come first.
__global__ void __launch_bounds__(kMostLongChunkWarps* kWarpSize, 1)
    kda_wgmma(const __grid_constant__ KdaTmaParams params) {
  const KdaParams& common = params.common;
  const int warp = warp_id(), recurring_warps = common.config.recurring_warps;
  if (threadIdx.x == 0) {
    for (Barrier& barrier : shared().landed) barrier.init(1);
    shared().prepared.init(kWarpSize, recurring_warps);
  }
  if (threadIdx.x >= kWarpSize && threadIdx.x < kWarpSize + 3)
    prefetch_tensor_map(&params.queries + (threadIdx.x - kWarpSize));
  // T and A are never written above their diagonals.
#pragma unroll 1
  for (Stage& stage : shared().stages) clear_shared(stage.updating, 2 * Tile::kSlabBytes);
  fence_async_access();
  wait_for_previous_kernel();
  let_next_kernel_start();

  Work work;
  if (!find_work(common, work)) return;
  if (uniform(work.segment.is_padding())) {
    if (warp < recurring_warps && !common.config.map_blocks)
      Recurrence(common, work, warp).write_zeros();
    return;
  }
  if (threadIdx.x == 0) shared().work = work;
  __syncthreads();
  if (warp < recurring_warps) {
    Recurrence(common, shared().work, warp).run();
  } else {
    Preparer(params, shared().work).run(warp - recurring_warps);
  }
}

FK_GROUP(kda_wgmma) { return listed_variants<kda_wgmma>(); }

}  // namespace fatattn::kernels::kda::hopper
