// Gathering on mma.sync, for small calls: a unit's even parts are a cluster's blocks, and merge
// through shared memory. The strips of the rows, of 128 channels each, are dealt to them in turn.
#include "fatkernels/ptx/cluster.cuh"
#include "fatkernels/ptx/variants.h"
#include "ops/gather/attend/mma_block.cuh"

namespace fatattn::kernels {

using namespace gather;

struct Inbox {
  static constexpr int kRowStrips = kLatentDim / 128, kStrips = kGatherMmaRows * kRowStrips;

  // By this block's strip, and then by sender.
  float4 sums[kStrips][kWarpSize];
  SoftmaxState states[kStrips];
  Barrier landed;

  // The whole block calls this.
  FK_DEVICE void open() {
    if (threadIdx.x == kWarpSize) landed.init(1);
    announce_to_cluster();
  }

  // A warp's row, once the whole block has waited for the cluster.
  FK_DEVICE void send(const WarpRow<kRowStrips>& own, int row, int blocks) const {
    const int rank = blockIdx.x & (blocks - 1);
#pragma unroll
    for (int quad = 0; quad < kRowStrips; ++quad) {
      const int strip = kRowStrips * row + quad, owner = strip & (blocks - 1),
                place = strip - owner + rank;
      send_if(true, owner, reinterpret_cast<const char*>(&sums[place][lane_id()]), own.sums[quad],
              landed);
      send_if(lane_id() == 0, owner, reinterpret_cast<const char*>(&states[place]), own.state,
              landed);
    }
  }

  // The whole block calls this.
  FK_DEVICE void finish(const GatherProblem& problem, const GatherPart& part, int blocks) {
    const int rank = blockIdx.x & (blocks - 1), strips = uniform(kRowStrips * part.rows);
    if (threadIdx.x == kWarpSize)
      arrive_expecting(
          landed, ((strips - rank + blocks - 1) & -blocks) * (sizeof(sums[0]) + sizeof(states[0])));
#pragma unroll 1
    for (int strip = rank + warp_id() * blocks; strip < strips; strip += warp_count() * blocks) {
      const int row = strip / kRowStrips, channel = strip % kRowStrips * 128 + 4 * lane_id();
      const RowTarget target = problem.target(part, row);
      landed.wait(0);
      const Partial total = Partial::combine<4>(0, 1, blocks, [&](int sender) {
        const float4 x = sums[strip - rank + sender][lane_id()];
        return Partial{states[strip - rank + sender], {x.x, x.y, x.z, x.w}};
      });
      target.write(problem, total.state, channel, total.sums);
      if (FK_RARELY(problem.has_statistics) && channel == 0)
        problem.write_statistics(part, row, total.state);
    }
  }
};
static_assert(sizeof(Inbox) <= kGatherInboxBytes);

template <Type kFormat, bool kIsBf16>
__global__ void __launch_bounds__(kMostGatherTeams* kGatherTeamThreads, 1)
    mla_gather_cluster(const __grid_constant__ GatherParams params) {
  using Block = GatherMma<kFormat, kIsBf16>;
  const auto inbox = []() -> Inbox& { return *reinterpret_cast<Inbox*>(Block::end_of_memory()); };
  if (threadIdx.x == kWarpSize) Block::header().open();
  inbox().open();
  wait_for_previous_kernel();
  let_next_kernel_start();
  PartQueue& queue = Block::header().queue;
  if (warp_id() == 0) {
    queue.fill_with_even_part(params);
  } else {
    prefetch_early_inputs(params);
  }
  __syncthreads();
  if (!uniform(queue.count)) return;
  const int blocks = params.config.cluster;
  Block(params).attend_in_one_run(
      queue.parts[0], [] { wait_for_cluster(); },
      [&](const auto& sums, int row) { inbox().send(sums, row, blocks); });
  inbox().finish(params.problem, queue.parts[0], blocks);
}

FK_GROUP(mla_gather_cluster) {
  return numbered_variants<kGatherMmaVariants>([](auto variant) {
    return mla_gather_cluster<kGatherFormats[variant / 2], variant % 2 == 1>;
  });
}

}  // namespace fatattn::kernels
