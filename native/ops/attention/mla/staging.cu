// See staging.h.
#include "ops/attention/mla/staging.h"

#include "common/raw_vec8.cuh"
#include "fatkernels/ptx/copy.cuh"
#include "fatkernels/ptx/math.cuh"
#include "fatkernels/ptx/variants.h"

namespace fatattn::kernels {

using namespace fk::ptx;

// The mask is fp16, in whole chunks of eight keys.
FK_DEVICE void survey_mask(const StagingParams& params) {
  constexpr int kLoads = 4;
  __shared__ int32_t first_altered, last_shown;
  const AttentionProblem& problem = params.problem;
  const Mask& mask = problem.mask;
  const auto request = problem.request(int32_t(blockIdx.x));
  const int32_t keys = fk::min(request.keys, int32_t(mask.keys)),
                queries = fk::min(request.queries, int32_t(mask.queries));
  // Under `causal`, fewer keys would move the queries.
  const bool may_trim = problem.window_right >= problem.max_queries - 1 && keys == request.keys &&
                        queries == request.queries;
  if (threadIdx.x == 0) first_altered = request.keys, last_shown = may_trim ? 0 : request.keys;
  __syncthreads();
  int32_t altered = INT32_MAX, shown = 0;
  for (int32_t query = 0; query < queries; ++query) {
    const char* row = mask.covered_row(request.index, 0, query);
    for (int32_t first = kVec8 * threadIdx.x; first < keys; first += kLoads * kVec8 * blockDim.x) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int32_t key = first + i * kVec8 * kStagingThreads;
        const auto [word] = load_chunk_if<Words<16>>(key < keys, stepped(row, key, 2));
        if (word[0] | word[1] | word[2] | word[3]) altered = fk::min(altered, key);
        const uint32_t hiding = mask.hiding_word();
        const bool is_hidden =
            word[0] == hiding && word[1] == hiding && word[2] == hiding && word[3] == hiding;
        if (key < keys && !is_hidden) shown = fk::max(shown, key + kVec8);
      }
    }
  }
  altered = INT32_MAX - lanes_greatest(INT32_MAX - altered);
  shown = lanes_greatest(shown);
  if (lane_id() == 0) atomicMin(&first_altered, altered), atomicMax(&last_shown, shown);
  __syncthreads();
  if (threadIdx.x != 0) return;
  params.plain_ends[request.index] = first_altered;
  params.key_ends[request.index] = fk::min(last_shown, request.keys);
}

// For a warp. A row that is too large or too small for fp16 is scaled by a power of two, whose
// inverse follows it.
FK_DEVICE void stage_query(const StagingParams& params, int32_t row) {
  constexpr int kVec8s = (kLatentDim + kRopeDim) / kVec8, kRounds = ceil_div(kVec8s, kWarpSize);
  const AttentionProblem& problem = params.problem;
  const int32_t head = row % problem.heads, tokens = int32_t(problem.max_queries);
  const int32_t request = row / problem.heads / tokens, token = row / problem.heads % tokens;
  Vec8 values[kRounds];
  float top = 0;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int vec8 = fk::min(round * kWarpSize + lane_id(), kVec8s - 1);
    const bool is_apart = problem.q_rope && vec8 >= kLatentDim / kVec8;
    const char* source =
        is_apart ? problem.q_rope.at(request, token, head) : problem.q.at(request, token, head);
    const int own = is_apart ? vec8 - kLatentDim / kVec8 : vec8;
    values[round] = RawVec8::aligned_if(true, Type::kF32, source, own).decoded();
  }
#pragma unroll
  for (int i = 0; i < kRounds * kVec8; ++i)
    top = fmaxf(top, fabsf(values[i / kVec8].values[i % kVec8]));
  const Type type = params.queries.layout.format;
  top = lanes_max<1, kWarpSize>(top);
  const bool fits = type == Type::kBf16 || top == 0 || (top >= 0x1p-7f && top < 0x1p15f);
  const int shift = fits ? 0 : fp16_shift(top);
  char* target = params.queries.at(request, token, head);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int vec8 = round * kWarpSize + lane_id();
    const float* x = values[round].values;
    Words<16> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs.word[i] =
          to_pair(type, x[2 * i] * power_of_two(shift), x[2 * i + 1] * power_of_two(shift));
    if (vec8 < kVec8s) store_as(target + 16 * vec8, pairs);
  }
  if (lane_id() == 0) store_as(target + 16 * kVec8s, power_of_two(-shift));
}

__global__ void __launch_bounds__(kStagingThreads, 1)
    mla_stage(const FK_GRID_CONSTANT StagingParams params) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (int(blockIdx.x) < params.mask_blocks) return survey_mask(params);
  const int32_t row = (blockIdx.x - params.mask_blocks) * warp_count() + warp_id();
  if (row < params.query_rows) stage_query(params, row);
}

FK_GROUP(mla_staging) { return listed_variants<mla_stage>(); }

}  // namespace fatattn::kernels
