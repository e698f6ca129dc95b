// The host side of the chunked kernels: what they take, and their launches.
#include <array>

#include "ops/kda/chunked/division.h"
#include "ops/kda/kernels.h"
#include "ops/kda/usage.h"

namespace fatattn {
namespace {

constexpr Features kChunkFeatures = kHasGateActivation | kHasGateBias | kHasLowerBound |
                                    kHasScalarGate | kHasBetaLogits | kHasNormalization |
                                    kHasInitialState | kHasFinalState | kHasStateIndices |
                                    kHasPackedTokens | kHasZeroPadding;
constexpr int kFewestChunkStages = 4;  // that a tuning file may ask for

// A query may leave the outputs out.
bool has_aligned_rows(const Rows& rows) { return !rows || rows.layout.alignment == 16; }

const char* chunk_refusal(const KdaProblem& problem, const TunedTarget& target) {
  if (problem.drafts) return "it does not keep a state for each token";
  if (is_step(problem, target)) return "a single token is quicker on the step kernel";
  const Type type = problem.q.layout.format, gate_type = problem.g.layout.format;
  if (type == Type::kF32) return "fp32 inputs are computed in fp32";
  if (problem.dim() % kVec8 || problem.value_dim() % kVec8) {
    return "it needs head sizes that are multiples of 8";
  }
  if (!problem.has_scalar_gate && gate_type != type && gate_type != Type::kF32) {
    return "it needs g to be fp32 or of q's type";
  }
  for (const Rows* rows : {&problem.q, &problem.k, &problem.v, &problem.g, &problem.out,
                           &problem.initial_state, &problem.final_state}) {
    if (has_aligned_rows(*rows) || (rows == &problem.g && problem.has_scalar_gate)) continue;
    return "it needs the rows of q, k, v, g, out and the states to be contiguous and 16-byte "
           "aligned";
  }
  const double items = double(problem.sequences()) * (1 + target.options.splits) * problem.heads;
  bool fits = problem.total_tokens < (1 << 30) && items < 0x1p26;
  for (const Rows* rows :
       {&problem.q, &problem.k, &problem.v, &problem.g, &problem.beta, &problem.out}) {
    fits &= rows->token_stride == int32_t(rows->token_stride);
  }
  return fits ? nullptr : "the call is too large for its 32-bit counters";
}

// A stride along an axis of one entry may be anything.
gpu::TmaArray tma_array(const KdaProblem& problem, const Rows& rows, int heads) {
  const int64_t outers = problem.cu_seqlens ? 1 : problem.batch;
  return {rows.data,
          {rows.layout.channels, problem.max_tokens, heads, outers},
          {problem.max_tokens > 1 ? rows.token_stride : 0, heads > 1 ? rows.head_stride : 0,
           outers > 1 ? rows.outer_stride : 0}};
}

std::array<gpu::TmaArray, 3> tma_arrays(const KdaProblem& problem) {
  const int key_heads = problem.heads / problem.group;
  return {tma_array(problem, problem.q, key_heads), tma_array(problem, problem.k, key_heads),
          tma_array(problem, problem.v, problem.heads)};
}

const char* wgmma_refusal(const KdaProblem& problem, const TunedTarget& target) {
  if (target.sm != 90) return "it is for Hopper";
  if (const char* found = chunk_refusal(problem, target)) return found;
  if (!problem.has_scalar_gate) return "it needs one gate for each head";
  if (problem.q.layout.format != Type::kBf16) return "it needs bf16";
  if (padded_dim(problem) != 128) return "it takes keys of 72 to 128 channels";
  if (!target.image(Group::kda_mma)) return "this build has no kda_mma, which joins its segments";
  for (const gpu::TmaArray& array : tma_arrays(problem)) {
    for (int axis = 0; axis < 3; ++axis) {
      if (array.sizes[axis + 1] > 1 && (array.strides[axis] <= 0 || array.strides[axis] >> 40))
        return "it needs q, k and v to have positive strides";
    }
  }
  return nullptr;
}

// What a division asks of either kernel.
KdaConfig config_of(const KdaProblem& problem, const Division& division) {
  const ChunkTeam& team = *division.team;
  KdaConfig config{};
  config.segments = segments_of(problem, division.segment_tokens);
  config.serves_maps = true;
  config.recurring_warps = team.recurring_warps;
  config.block_rows = block_rows(team);
  config.value_tiles = ceil_div(config.block_rows, 64);
  config.value_blocks = blocks_for(problem.value_dim(), team);
  return config;
}

int map_blocks(const KdaConfig& config) { return ceil_div(config.segments.dim, config.block_rows); }

// `launch` lacks only its grid.
Launch over_segments(const KdaProblem& problem, const KdaConfig& config, Launch launch) {
  const int records = fk::max(config.serves_maps ? config.segments.records : 0,
                              config.serves_tails ? config.tails.segments.records : 0);
  launch.grid = {(records + problem.sequences()) * problem.heads * config.value_blocks};
  return launch;
}

void add_exact_launches(const KdaProblem& problem, Launch chunks, KdaPlan& plan) {
  const KdaConfig& config = plan.config;
  const Segments& segments = config.segments;
  const int64_t records = int64_t{segments.records} * problem.heads;
  chunks.grid = {records * (config.value_blocks + map_blocks(config))};
  if (records) plan.add(chunks);
  if (records && problem.max_tokens > 2 * int64_t{segments.segment_tokens}) {
    plan.add({.group = Group::kda_mma,
              .variant = compose_variant(segments.dim),
              .grid = {fk::min(records, problem.batch * problem.heads) * segments.value_rows /
                       kComposeRows},
              .threads = 2 * segments.dim,
              .pdl = true});
  }
  plan.add_main(over_segments(problem, config, chunks));
}

// Completes the config.
Launch mma_launch(const KdaProblem& problem, const TunedTarget& target, const Overrides& overrides,
                  const ChunkTeam& team, KdaConfig& config) {
  const int dim = config.segments.dim;
  const bool is_bf16 = problem.q.layout.format == Type::kBf16;
  const int spare_tiles = writes_exact_keys(problem.has_scalar_gate, is_bf16) ? 0 : dim / 64;
  config.stage_bytes =
      chunk_stage_bytes(dim) + (config.value_tiles + spare_tiles) * kChunkTileBytes;
  config.stages = fk::min((target.shared_bytes_per_block - kChunkHeaderBytes) / config.stage_bytes,
                          fk::clamp(value_or(overrides.stages, kMostChunkStages),
                                    kFewestChunkStages, kMostChunkStages));
  config.preparing_warps = fk::clamp(config.stages - 2, 1, kMostChunkWarps - team.recurring_warps);
  const bool is_bounded = problem.gate == Gate::kSigmoid && !problem.has_scalar_gate &&
                          problem.g.layout.format != Type::kF32 && dim <= kMostCutDim &&
                          problem.lower_bound >= kLowestBoundedGate && problem.lower_bound < -1e-3f;
  return {.group = Group::kda_mma,
          .variant = ChunkVariant{team.layout, is_bf16, is_bounded}.index(),
          .grid = {},
          .threads = (config.recurring_warps + config.preparing_warps) * kWarpSize,
          .shared_bytes = kChunkHeaderBytes + config.stages * config.stage_bytes,
          .pdl = true};
}

Overrides overrides_for(const KdaProblem& problem, const TunedTarget& target) {
  const TunedRow* row = target.tuned_row(problem);
  return row ? row->overrides : Overrides{};
}

void plan_mma(const KdaProblem& problem, const TunedTarget& target, KdaPlan& plan) {
  const Overrides overrides = overrides_for(problem, target);
  const Divider divider(problem, target, overrides, target.tuning(kKdaTuning).teams, kChunkTokens);
  const Division exact = divider.exact();
  plan.config = config_of(problem, exact);
  const Launch chunks = mma_launch(problem, target, overrides, *exact.team, plan.config);
  const std::optional<Division> quick = divider.by_tails(exact);
  if (!quick) return add_exact_launches(problem, chunks, plan);

  KdaConfig& other = plan.for_tails = config_of(problem, *quick);
  other.segments.rows = other.segments.value_rows;
  plan.config.tails = other.tails = {other.segments, other.segments.records * problem.heads,
                                     quick->longest_tail, nullptr};
  plan.config.serves_tails = quick->team == exact.team;
  other.serves_maps = false, other.serves_tails = true;
  plan.add({.group = Group::kda_survey,
            .grid = {other.tails.count},
            .threads = kSurveyThreads,
            .pdl = true});
  add_exact_launches(problem, chunks, plan);
  if (plan.config.serves_tails) return;
  plan.add(
      over_segments(problem, other, mma_launch(problem, target, overrides, *quick->team, other)));
}

void plan_wgmma(const KdaProblem& problem, const TunedTarget& target, KdaPlan& plan) {
  const Division division = Divider(problem, target, overrides_for(problem, target),
                                    target.tuning(kKdaTuning).wgmma_teams, kLongChunkTokens)
                                .exact();
  plan.config = config_of(problem, division);
  plan.config.preparing_warps =
      fk::min(kLongChunkStages - 1, kMostLongChunkWarps - plan.config.recurring_warps);
  add_exact_launches(
      problem,
      {.group = Group::kda_wgmma,
       .grid = {},
       .threads = (plan.config.recurring_warps + plan.config.preparing_warps) * kWarpSize,
       .shared_bytes = kLongChunkStages * kLongChunkStageBytes + kLongChunkHeaderBytes,
       .pdl = true},
      plan);
}

KdaConfig config_for(const Launch& launch, const KdaPlan& plan, void* workspace) {
  KdaConfig config = &launch > &plan.main() ? plan.for_tails : plan.config;
  if (&launch < &plan.main()) config.map_blocks = map_blocks(config), config.serves_tails = false;
  config.tails.tokens = static_cast<int32_t*>(workspace);
  config.segments.memory = config.tails.segments.memory =
      static_cast<float*>(workspace) + round_up(config.tails.count, 32);
  return config;
}

void launch_mma(const KdaProblem& problem, const KdaPlan& plan, void* workspace,
                gpu::Stream& stream) {
  for (const Launch& launch : plan.launches()) {
    const KdaParams params{problem, config_for(launch, plan, workspace)};
    stream.launch(launch, &params);
  }
}

void launch_wgmma(const KdaProblem& problem, const KdaPlan& plan, void* workspace,
                  gpu::Stream& stream) {
  KdaTmaParams params{{}, {}, {}, {problem, {}}};
  if (problem.total_tokens) {
    const auto [queries, keys, values] = tma_arrays(problem);
    params.queries = gpu::map_for_tma(queries, kLongChunkTokens);
    params.keys = gpu::map_for_tma(keys, kLongChunkTokens);
    params.values = gpu::map_for_tma(values, kLongChunkTokens);
  }
  for (const Launch& launch : plan.launches()) {
    params.common.config = config_for(launch, plan, workspace);
    stream.launch(launch,
                  launch.group == Group::kda_wgmma ? static_cast<void*>(&params) : &params.common);
  }
}

std::string mma_name(int index) {
  const ChunkVariant variant = ChunkVariant::of(index);
  const ChunkLayout& layout = kChunkLayouts[variant.layout];
  return concat("k", layout.dim, "_r", layout.warp_rows, variant.is_bf16 ? "_bf16" : "_fp16",
                variant.is_bounded ? "_bounded" : "");
}

}  // namespace

extern const KdaKernel kKdaWgmma{
    .group = Group::kda_wgmma,
    .tier = Tier::kWgmma,
    .min_sm = 90,
    .features = kChunkFeatures,
    .refusal = wgmma_refusal,
    .plan = plan_wgmma,
    .launch = launch_wgmma,
};

extern const KdaKernel kKdaMma{
    .group = Group::kda_mma,
    .tier = Tier::kMma,
    .min_sm = 80,
    .features = kChunkFeatures,
    .refusal = chunk_refusal,
    .plan = plan_mma,
    .launch = launch_mma,
    .variant_name = mma_name,
};

}  // namespace fatattn
