// What runs before a tensor-core prefill kernel that has a mask or a slab.
#include "fatkernels/ptx/variants.h"
#include "ops/attention/prefill/mask_summary.cuh"
#include "ops/attention/prefill/slab_filler.cuh"

namespace fatattn::kernels {

using namespace prefill;

// With no bound on the blocks, ptxas would spill on sm_86 and sm_89 to fit more of them.
__global__ void __launch_bounds__(kAidThreads, kResidentAidBlocks)
    prefill_summarize_mask(const FK_GRID_CONSTANT AidParams params) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  summarize_mask(params.common, gridDim.x);
}

// On Turing and from sm_100, so many blocks would leave it a register short.
template <bool kIsBf16>
__global__ void __launch_bounds__(kAidThreads, kResidentAidBlocks - (kArch < 80 || kArch >= 100))
    prefill_fill_slab(const FK_GRID_CONSTANT AidParams params) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int first = params.summary_blocks;
  if (int(blockIdx.x) < first) return summarize_mask(params.common, first);
  SlabFiller<kIsBf16>(params, (blockIdx.x - first) * kAidWarps + warp_id(),
                      (gridDim.x - first) * kAidWarps)
      .run();
}

FK_GROUP(prefill_aids) {
  return listed_variants<prefill_summarize_mask, prefill_fill_slab<false>,
                         prefill_fill_slab<true>>();
}

}  // namespace fatattn::kernels
