// The gated delta rule in chunks, on mma.sync. chunk.cuh has the algebra.
#include "fatkernels/ptx/variants.h"
#include "ops/kda/chunked/compose.cuh"
#include "ops/kda/chunked/prepare.cuh"
#include "ops/kda/chunked/recur.cuh"

namespace fatattn::kernels {

using namespace kda;

template <int kDim, int kRows, bool kIsBf16, bool kIsBounded>
__global__ void __launch_bounds__(kMostChunkWarps* kWarpSize, 1)
    kda_mma(const FK_GRID_CONSTANT KdaParams params) {
  const KdaProblem& problem = params.problem;
  const int warp = warp_id(), recurring_warps = params.config.recurring_warps;
  if (threadIdx.x < kMostChunkStages) {
    header().full[threadIdx.x].init(kWarpSize);
    header().empty[threadIdx.x].init(recurring_warps * kWarpSize);
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  Work work;
  if (!find_work(params, work)) return;

  using Rows = Recurrence<kDim, kRows, kIsBf16, kIsBounded>;
  if (uniform(work.segment.is_padding())) {
    if (warp < recurring_warps && !params.config.map_blocks) Rows(params, work, warp).write_zeros();
    return;
  }
#pragma unroll 1
  for (int first = 0; first < kDim; first += kGateBiasThreads) {
    const int channel = first + threadIdx.x;
    if (threadIdx.x >= kGateBiasThreads) continue;
    header().gate_bias[channel] =
        problem.gate_bias(work.head, fk::min(channel, problem.dim() - 1)) *
        gate_slope(problem, problem.gate_rate(work.head));
  }
  if (threadIdx.x == 0) header().starts = work.starts(problem);
  __syncthreads();
  if (warp < recurring_warps) {
    Rows(params, work, warp).run();
  } else if constexpr (kIsBounded) {
    Preparer<kDim, kIsBf16, GateForm::kBounded>(params, work).run(warp - recurring_warps);
  } else if (problem.has_scalar_gate) {
    Preparer<kDim, kIsBf16, GateForm::kPerHead>(params, work).run(warp - recurring_warps);
  } else {
    Preparer<kDim, kIsBf16, GateForm::kPerChannel>(params, work).run(warp - recurring_warps);
  }
}

// Blocks are numbered by sequence, head and rows. If sequences outnumber records, the first record
// of each stands for it.
template <int kDim>
__global__ void __launch_bounds__(Composer<kDim>::kThreads)
    kda_compose(const FK_GRID_CONSTANT KdaParams params) {
  __shared__ __align__(16) typename Composer<kDim>::Rows states[2];
  const KdaProblem& problem = params.problem;
  const Segments& segments = params.config.segments;
  const unsigned row_blocks = segments.value_rows / kComposeRows, heads = problem.heads;
  const int item = blockIdx.x / row_blocks / heads;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (all_forget(params.config)) return;
  const bool is_sequence = problem.batch <= segments.records;
  const auto sequence = problem.sequence(
      is_sequence ? item : sequence_holding(problem, (item + 1) * segments.segment_tokens - 1));
  const int cuts = uniform(cut_count(segments, sequence.tokens));
  const int record = uniform(first_token(problem, sequence) / segments.segment_tokens);
  if (uniform((!is_sequence && record != item) || cuts < 2 || sequence.is_padding())) return;
  Composer<kDim>(params, blockIdx.x / row_blocks % heads, blockIdx.x % row_blocks * kComposeRows)
      .run(record, cuts, states);
}

FK_GROUP(kda_mma) {
  return numbered_variants<compose_variant(128) + 1>([](auto index) {
    if constexpr (index < kChunkVariants) {
      constexpr ChunkVariant kVariant = ChunkVariant::of(index);
      constexpr ChunkLayout kLayout = kChunkLayouts[kVariant.layout];
      return kda_mma<kLayout.dim, kLayout.warp_rows, kVariant.is_bf16, kVariant.is_bounded>;
    } else {
      return kda_compose < index == compose_variant(64) ? 64 : 128 > ;
    }
  });
}

}  // namespace fatattn::kernels
