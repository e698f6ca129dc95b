// The host side of the MLA kernels on mma.sync and wgmma.
#include "ops/attention/common/constraints.h"
#include "ops/attention/common/latent.h"
#include "ops/attention/common/split_plan.h"
#include "ops/attention/common/turing.h"
#include "ops/attention/mla/params.h"
#include "ops/attention/mla/staging_plan.h"
#include "ops/attention/mla/tuning.h"

namespace fatattn {
namespace {

constexpr Features kFeatures = kHasCausal | kHasMask | kHasPackedQueries | kHasKeyLengths |
                               kHasPages | kHasLse | kHasSplitRope;

// With more blocks of rows, the keys that a prompt hides from its first ones begin to count.
constexpr int kWidestGang = 16;

bool mixes_types(const AttentionProblem& problem) {
  return problem.k.layout.format != problem.q.layout.format;
}

// The rows that choose the kernel. With batch_invariant, they must not depend on the batch.
int64_t deciding_rows(const AttentionProblem& problem, const TunedTarget& target,
                      const Pass& pass) {
  if (!target.options.batch_invariant) return problem.heads * pass.planned_queries;
  return problem.heads * (pass.is_short ? 1 : kStepQueries);
}

// Whether every request can have blocks for all of its rows side by side, with few of them idle.
bool has_one_gang_width(const Pass& pass, int row_blocks, int resident) {
  const AttentionProblem& problem = pass.problem;
  if (row_blocks == 1 || (pass.is_short && pass.overrides.splits)) return true;
  const bool rows_are_alike =
      !problem.cu_seqlens_q || problem.packed_queries == problem.batch * pass.planned_queries;
  return rows_are_alike && row_blocks <= kWidestGang && 20 * (resident % row_blocks) <= resident;
}

// Plans the split of the keys, and gives the count of blocks.
int64_t plan_blocks(const Pass& pass, const TunedTarget& target, PassPlan& plan, int block_rows,
                    int tile_keys) {
  const AttentionProblem& problem = pass.problem;
  const int resident = target.device.multiprocessors;
  KeySplit& split = plan.split;
  const MlaTuning& tuning = target.tuning(kMlaTuning);
  const int row_blocks = int(ceil_div(split.planned_queries * problem.heads, block_rows));
  MlaConfig& config = plan.emplace<MlaConfig>();
  static_cast<GangPlan&>(config) = tiling_of(problem, block_rows, tile_keys);
  config.k_rope = rope_of(problem.k, problem.k_rope);
  config.page_size = endless_page_size(problem);
  config.row_blocks = Divisor(row_blocks);
  config.prefetch_keys = tuning.prefetch_keys;
  config.converts_cache = mixes_types(problem);

  const MlaPartCosts& costs = block_rows > 32 ? tuning.many_rows : tuning.few_rows;
  const SplitLimits limits{fk::max(resident / row_blocks, 1), tuning.most_splits,
                           costs.least_keys / kTileKeys, costs.segment_keys / kTileKeys,
                           costs.snap_keys / kTileKeys};
  if (!split_as_asked(pass, target, split, limits.most_parts, limits.segment_cost)) {
    if (!has_one_gang_width(pass, row_blocks, resident)) {
      const int32_t slot_floats = plan_gangs(pass, target, resident,
                                             {.item = costs.segment_keys,
                                              .combine = costs.segment_keys,
                                              .snap = costs.snap_keys,
                                              .least_part = costs.least_keys},
                                             config);
      if (config.places) {
        split.slot_floats = slot_floats;
        split.is_one_wave = true;
        return plan.gang_places = config.places;
      }
    }
    if (row_blocks <= resident) split_freely(pass, target, limits, split);
  }
  const int64_t blocks = (split.is_stream_k ? 1 : problem.batch) * split.parts.value() * row_blocks;
  split.is_one_wave = blocks <= resident && !split.keeps_splits;
  return blocks;
}

const char* shared_refusal(const Pass& pass, const TunedTarget& target) {
  const AttentionProblem& problem = pass.problem;
  if (!problem.is_latent && target.options.batch_invariant) return "only mla is invariant on it";
  if (const char* refusal = staging_refusal(pass, target)) return refusal;
  if (const char* refusal = latent_refusal(Staging(problem).staged)) return refusal;
  const double blocks = double(problem.batch) *
                        (double(pass.planned_queries) * problem.heads / 16 + 1) *
                        fk::max(target.options.splits, 64);
  return problem.fits_32_bits() && blocks < 0x1p31 ? nullptr : kCounterRefusal;
}

const char* mma_refusal(const Pass& pass, const TunedTarget& target) {
  if (const char* refusal = shared_refusal(pass, target)) return refusal;
  const bool has_bf16 =
      pass.problem.q.layout.format == Type::kBf16 || pass.problem.k.layout.format == Type::kBf16;
  return has_bf16 && is_turing(Group::mla_mma, target) ? kTuringRefusal : nullptr;
}

// `kPlanMain` sees the problem as staging leaves it.
template <auto kPlanMain>
void plan_mla(const Pass& pass, const TunedTarget& target, PassPlan& plan) {
  const Staging staging(pass.problem);
  if (staging.is_needed()) plan.add(staging.launch());
  kPlanMain(pass.over(staging.staged), target, staging.is_needed(), plan);
  plan.get<MlaConfig>().staging_offset = tables_offset(pass.problem, target);
}

// Launches the staging, if there is any.
MlaParams staged_params(const Pass& pass, const PassPlan& plan, void* workspace,
                        gpu::Stream& stream) {
  MlaConfig config = plan.get<MlaConfig>();
  const Staging staging(pass.problem, static_cast<char*>(workspace) + config.staging_offset);
  if (staging.is_needed()) stream.launch(plan.launches()[0], &staging.params);
  config.q_rope = rope_of(staging.staged.q, staging.staged.q_rope);
  config.has_query_factors = staging.params.query_rows > 0;
  config.plain_ends = reinterpret_cast<const char*>(staging.params.plain_ends);
  return params_of(pass.over(staging.staged), plan, config, workspace);
}

void plan_mma(const Pass& pass, const TunedTarget& target, bool is_staged, PassPlan& plan) {
  const AttentionProblem& problem = pass.problem;
  const int room = shared_bytes_for(Group::mla_mma, target);
  const int64_t rows = fk::min<int64_t>(deciding_rows(problem, target, pass),
                                        value_or(pass.overrides.tile_rows, INT32_MAX));
  const auto fits = [&](int index) {
    return mla_shared_bytes(kMlaMmaVariants[index], 1, kFewestMlaStages) <= room;
  };
  int index = rows > 16 && fits(2) ? 2 : fits(0) ? 0 : 1;
  const int teams = rows > 32 && index == 2 ? kMlaTeams : 1;
  const MlaVariant& variant = kMlaMmaVariants[index];
  // A tile that is being converted is neither in use nor on its way.
  const int usual = target.tuning(kMlaTuning).pipeline_keys / variant.keys + mixes_types(problem);
  int stages = fk::clamp(value_or(pass.overrides.stages, usual), kFewestMlaStages, kMostMlaStages);
  while (mla_shared_bytes(variant, teams, stages) > room) --stages;
  const int64_t blocks = plan_blocks(pass, target, plan, teams * variant.team_rows, variant.keys);
  MlaConfig& config = plan.get<MlaConfig>();
  config.stages = stages;
  if (index == 0 && !config.places && !config.converts_cache && !is_staged &&
      !target.options.batch_invariant && !target.options.splits)
    index = kSpecializedMlaVariant;
  plan.add_main({.group = Group::mla_mma,
                 .variant = 2 * index + (problem.q.layout.format == Type::kBf16),
                 .grid = {blocks},
                 .threads = kMlaTeams * kMlaTeamWarps * kWarpSize,
                 .shared_bytes = mla_shared_bytes(variant, teams, stages),
                 .pdl = true});
}

void launch_mma(const Pass& pass, const PassPlan& plan, void* workspace, gpu::Stream& stream) {
  const MlaParams params = staged_params(pass, plan, workspace, stream);
  stream.launch(plan.main(), &params);
}

std::string mma_name(int kernel) {
  const MlaVariant& variant = kMlaMmaVariants[kernel / 2];
  return concat("r", variant.team_rows, "_n", variant.keys, kernel % 2 ? "_bf16" : "_fp16");
}

const char* wgmma_refusal(const Pass& pass, const TunedTarget& target) {
  const AttentionProblem& problem = pass.problem;
  if (const char* refusal = shared_refusal(pass, target)) return refusal;
  const bool is_few = deciding_rows(problem, target, pass) <= target.tuning(kMlaTuning).mma_rows &&
                      target.allows(Tier::kMma) && pass.overrides.tier != Tier::kWgmma;
  return is_few ? "so few rows are quicker on mma.sync" : nullptr;
}

void plan_wgmma(const Pass& pass, const TunedTarget& target, bool, PassPlan& plan) {
  const AttentionProblem& problem = pass.problem;
  const int64_t blocks = plan_blocks(pass, target, plan, kMlaWgmmaRows, kMlaWgmmaKeys);
  MlaConfig& config = plan.get<MlaConfig>();
  config.uses_tma = problem.page_size % kMlaBoxKeys == 0 && suits_tma(problem, problem.k) &&
                    suits_tma(problem, config.k_rope) &&
                    !problem.k.outer_stride == !config.k_rope.outer_stride;
  plan.add_main(
      {.group = Group::mla_wgmma,
       .variant = problem.q.layout.format == Type::kBf16,
       .grid = {blocks},
       .threads = kMlaWgmmaThreads,
       .shared_bytes = kMlaWgmmaHeaderBytes + kMlaWgmmaStages * kMlaWgmmaKeys * kLatentRowBytes,
       .pdl = true});
}

void launch_wgmma(const Pass& pass, const PassPlan& plan, void* workspace, gpu::Stream& stream) {
  const MlaConfig& config = plan.get<MlaConfig>();
  MlaWgmmaParams params{{}, {}, staged_params(pass, plan, workspace, stream)};
  if (config.uses_tma) {
    params.latent = map_cache(pass.problem, pass.problem.k, kMlaBoxKeys);
    params.rope = map_cache(pass.problem, config.k_rope, kMlaBoxKeys);
  }
  stream.launch(plan.main(), &params);
}

std::string wgmma_name(int variant) { return variant ? "bf16" : "fp16"; }

}  // namespace

extern const AttentionKernel kMlaWgmma{
    .group = Group::mla_wgmma,
    .tier = Tier::kWgmma,
    .features = kFeatures,
    .refusal = wgmma_refusal,
    .plan = plan_mla<plan_wgmma>,
    .launch = launch_wgmma,
    .variant_name = wgmma_name,
};

extern const AttentionKernel kMlaMma{
    .group = Group::mla_mma,
    .tier = Tier::kMma,
    .features = kFeatures,
    .refusal = mma_refusal,
    .plan = plan_mla<plan_mma>,
    .launch = launch_mma,
    .variant_name = mma_name,
};

}  // namespace fatattn
