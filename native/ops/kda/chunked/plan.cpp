// The host side of the chunked kernel: what it takes, and how it fills the GPU.
#include "ops/kda/chunked/tuning.h"
#include "ops/kda/kernels.h"
#include "ops/kda/usage.h"
#include "ops/kda/workspace.h"

namespace fatattn {
namespace {

constexpr int kMostSegments = 64;
constexpr int kFewestChunkStages = 4;       // with fewer, a block lacks a thread for each channel
constexpr double kOverrideDiscount = 1e-6;  // no other team is that much quicker
// One head that remembers is enough to hold up a launch, and most layers have one.
constexpr double kChanceOfMaps = 0.85;

// A query may leave the outputs out.
bool has_aligned_rows(const Rows& rows) { return !rows || rows.layout.alignment == 16; }

const char* chunk_refusal(const KdaProblem& problem, const TunedTarget& target) {
  if (problem.drafts) return "it does not keep a state for each token";
  if (is_step(problem, target)) return "a single token is quicker on the step kernel";
  const Type type = problem.q.layout.format, gate_type = problem.g.layout.format;
  if (type == Type::kF32) return "fp32 inputs are computed in fp32";
  if (problem.dim() > 128) return "it takes keys of up to 128 channels";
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

// Of the launch that finds the maps, in a plan that cuts time.
struct MapBlocks {
  int count;
};

// Finds the quickest way to fill the GPU: blocks that share a head's rows each prepare all of its
// chunks, and segments take about 2.6 times the work.
class ChunkPlanner {
 public:
  ChunkPlanner(const KdaProblem& problem, const TunedTarget& target, const Overrides& overrides)
      : problem_(problem),
        target_(target),
        overrides_(overrides),
        tuning_(target.tuning(kKdaTuning)),
        dim_(padded_dim(problem)),
        longest_(fk::max<int64_t>(likely_longest(problem), 1)),
        sequences_(fk::min(fk::max<int64_t>(ceil_div(problem.total_tokens, longest_), 1),
                           problem.batch)) {}

  void plan(KdaPlan& plan) const {
    const Options& options = target_.options;
    Division best;
    if (options.splits || options.batch_invariant) {
      consider(best, options.splits > 1 ? segment_length(at_least_mean(), options.splits)
                                        : problem_.likely_tokens);
    } else {
      consider(best, problem_.likely_tokens);
      const int64_t most_records = kMostRecordsPerMultiprocessor * target_.device.multiprocessors;
      const int shortest = fk::max(kShortestSegment, tuning_.min_segment_chunks * kChunkTokens);
      const int most = fk::min(value_or(overrides_.splits, kMostSegments), kMostSegments);
      for (int count = 3; count <= most; count += overrides_.splits ? 1 : 1 + count / 16) {
        const int64_t length = segment_length(longest_, count);
        if (length < shortest || problem_.total_tokens / length * problem_.heads > most_records)
          break;
        if (overrides_.splits) best = {};
        consider(best, length);
      }
    }
    add_launches(*best.team, segments_of(problem_, best.segment_tokens), plan);
  }

 private:
  struct Division {
    const ChunkTeam* team = nullptr;
    int64_t segment_tokens = 0;
    double nanoseconds = 0;
  };

  // Without a bound, lengths are taken to spread evenly from nothing.
  static int64_t likely_longest(const KdaProblem& problem) {
    return problem.knows_longest ? problem.likely_tokens
                                 : 2 * problem.total_tokens / (problem.batch + 1);
  }

  // Shorter segments than this gives would outnumber the records in the workspace.
  int64_t at_least_mean() const {
    return fk::max(problem_.likely_tokens,
                   ceil_div(problem_.total_tokens, fk::max<int64_t>(problem_.batch, 1)));
  }

  static int64_t segment_length(int64_t tokens, int count) {
    return round_up(ceil_div(tokens, count), kChunkTokens);
  }

  static int block_rows(const ChunkTeam& team) {
    return team.recurring_warps * kChunkLayouts[team.layout].warp_rows;
  }

  static int blocks_for(int rows, const ChunkTeam& team) {
    return ceil_div(rows, block_rows(team));
  }

  void consider(Division& best, int64_t segment_tokens) const {
    for (const ChunkTeam& team : tuning_.teams) {
      if (kChunkLayouts[team.layout].dim != dim_) continue;
      const double nanoseconds = block_rows(team) == overrides_.tile_rows
                                     ? estimate(team, segment_tokens) * kOverrideDiscount
                                     : estimate(team, segment_tokens);
      if (!best.team || nanoseconds < best.nanoseconds) best = {&team, segment_tokens, nanoseconds};
    }
  }

  double estimate(const ChunkTeam& team, int64_t segment_tokens) const {
    const int64_t tokens = fk::clamp<int64_t>(segment_tokens, 1, longest_);
    const int64_t count = ceil_div(longest_, tokens);
    const auto launch = [&](int64_t blocks_per_head) {
      const int64_t waves =
          ceil_div(sequences_ * problem_.heads * blocks_per_head, target_.device.multiprocessors);
      return double(waves) * (double(ceil_div(tokens, kChunkTokens)) * team.nanoseconds +
                              tuning_.block_nanoseconds);
    };
    const int value_blocks = blocks_for(problem_.value_dim(), team);
    if (count == 1) return launch(value_blocks);
    const double maps = launch((count - 1) * value_blocks + (count - 2) * blocks_for(dim_, team)) +
                        double(count - 2) * tuning_.compose_nanoseconds;
    return (is_surveyed(problem_) ? kChanceOfMaps * maps + tuning_.block_nanoseconds : maps) +
           tuning_.block_nanoseconds + launch(count * value_blocks);
  }

  void add_launches(const ChunkTeam& team, const Segments& segments, KdaPlan& plan) const {
    const int value_tiles = ceil_div(block_rows(team), 64);
    const bool has_wide_gates = !problem_.has_scalar_gate && problem_.g.layout.format == Type::kF32;
    const bool has_spare_tiles =
        !writes_exact_keys(problem_.has_scalar_gate, problem_.q.layout.format == Type::kBf16);
    const int stage_bytes = chunk_stage_bytes(dim_) +
                            (value_tiles + (has_spare_tiles ? dim_ / 64 : 0)) * kChunkTileBytes;
    const int stages = fk::min((target_.shared_bytes_per_block - kChunkHeaderBytes) / stage_bytes,
                               fk::clamp(value_or(overrides_.stages, kMostChunkStages),
                                         kFewestChunkStages, kMostChunkStages));
    const bool is_bounded = problem_.gate == Gate::kSigmoid && !problem_.has_scalar_gate &&
                            !has_wide_gates && problem_.lower_bound >= kLowestBoundedGate &&
                            problem_.lower_bound < -1e-3f;
    const KdaConfig& config =
        plan.config = {segments,
                       team.recurring_warps,
                       fk::min(kMostChunkWarps - team.recurring_warps, stages - 2),
                       stages,
                       stage_bytes,
                       value_tiles,
                       block_rows(team),
                       blocks_for(problem_.value_dim(), team),
                       0};
    const int variant =
        4 * team.layout + 2 * (problem_.q.layout.format == Type::kBf16) + is_bounded;
    const auto chunks = [&](int64_t items, int map_blocks) -> Launch {
      return {.group = Group::kda_mma,
              .variant = variant,
              .grid = {items * problem_.heads * (config.value_blocks + map_blocks)},
              .threads = (config.recurring_warps + config.preparing_warps) * kWarpSize,
              .shared_bytes = kChunkHeaderBytes + stages * stage_bytes,
              .pdl = true};
    };
    if (segments.records && segments.is_surveyed) {
      plan.add({.group = Group::kda_survey,
                .grid = {int64_t{segments.records} * problem_.heads},
                .threads = kSurveyThreads,
                .pdl = true});
    }
    if (segments.records) {
      plan.emplace<MapBlocks>() = {blocks_for(dim_, team)};
      plan.add(chunks(segments.records, blocks_for(dim_, team)));
    }
    if (segments.records && problem_.max_tokens > 2 * int64_t{segments.segment_tokens}) {
      const int64_t blocks =
          int64_t{segments.records} * problem_.heads * segments.value_rows / kComposeRows;
      plan.add({.group = Group::kda_mma,
                .variant = compose_variant(dim_),
                .grid = {blocks},
                .threads = 2 * dim_,
                .pdl = true});
    }
    plan.add_main(chunks(segments.records + problem_.sequences(), 0));
  }

  const KdaProblem& problem_;
  const TunedTarget& target_;
  const Overrides overrides_;
  const KdaTuning& tuning_;
  const int dim_;
  const int64_t longest_, sequences_;  // as if all were that long
};

void plan_chunks(const KdaProblem& problem, const TunedTarget& target, KdaPlan& plan) {
  const TunedRow* row = target.tuned_row(problem);
  ChunkPlanner(problem, target, row ? row->overrides : Overrides{}).plan(plan);
}

void launch_chunks(const KdaProblem& problem, const KdaPlan& plan, void* workspace,
                   gpu::Stream& stream) {
  KdaParams params{problem, plan.config};
  params.config.segments.memory = static_cast<float*>(workspace);
  for (const Launch& launch : plan.launches()) {
    params.config.map_blocks = &launch == &plan.main() ? 0 : plan.get<MapBlocks>().count;
    stream.launch(launch, &params);
  }
}

std::string chunk_name(int variant) {
  const ChunkLayout& layout = kChunkLayouts[variant / 4];
  return concat("k", layout.dim, "_r", layout.warp_rows, variant & 2 ? "_bf16" : "_fp16",
                variant & 1 ? "_bounded" : "");
}

}  // namespace

extern const KdaKernel kKdaMma{
    .group = Group::kda_mma,
    .tier = Tier::kMma,
    .min_sm = 80,
    .features = kHasGateActivation | kHasGateBias | kHasLowerBound | kHasScalarGate |
                kHasBetaLogits | kHasNormalization | kHasInitialState | kHasFinalState |
                kHasStateIndices | kHasPackedTokens | kHasZeroPadding,
    .refusal = chunk_refusal,
    .plan = plan_chunks,
    .launch = launch_chunks,
    .variant_name = chunk_name,
};

}  // namespace fatattn
