// The gathering kernel on mma.sync.
#include "fatkernels/ptx/variants.h"
#include "ops/gather/attend/mma_block.cuh"

namespace fatattn::kernels {

using namespace gather;

template <Type kFormat, bool kIsBf16>
__global__ void __launch_bounds__(kMostGatherTeams* kGatherTeamThreads, 1)
    mla_gather_mma(const __grid_constant__ GatherParams params) {
  using Block = GatherMma<kFormat, kIsBf16>;
  if (threadIdx.x == 0) Block::header().open();
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  Block::header().queue.for_each(
      params, [&](const GatherPart& part) { return Block(params).attend(part); },
      [] { Block::header().sync(); });
}

FK_GROUP(mla_gather_mma) {
  return numbered_variants<kGatherMmaVariants>(
      [](auto variant) { return mla_gather_mma<kGatherFormats[variant / 2], variant % 2 == 1>; });
}

}  // namespace fatattn::kernels
