#include "ops/kda/kernels.h"

#include "fatkernels/runtime/error.h"

namespace fatattn {
namespace {

// No tuning row may pass these, so that a queried workspace stays large enough.
constexpr int kMostRecordsPerMultiprocessor = 2;  // counting each head's
constexpr int kShortestSegment = 4 * kChunkTokens;

constexpr int kMostSegments = 64;
constexpr int kFewestChunkStages = 4;       // with fewer, a block lacks a thread for each channel
constexpr double kOverrideDiscount = 1e-6;  // no other team is that much quicker

int padded_dim(const KdaProblem& problem) { return problem.dim() <= 64 ? 64 : 128; }

// A query may leave the outputs out.
bool has_aligned_rows(const Rows& rows) { return !rows || rows.layout.alignment == 16; }

const char* chunk_refusal(const KdaProblem& problem, const Target& target) {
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

Segments segments_of(const KdaProblem& problem, int64_t segment_tokens) {
  const int dim = padded_dim(problem), value_rows = round_up(problem.value_dim(), kComposeRows);
  const bool is_cut = problem.batch && segment_tokens < problem.likely_tokens;
  return {is_cut ? int32_t(segment_tokens) : 1,
          is_cut ? int32_t(problem.total_tokens / segment_tokens) : 0,
          dim,
          value_rows,
          value_rows + fk::max(dim, value_rows),
          nullptr};
}

// It never shrinks as the batch or the lengths grow, and is the same for every kernel.
uint64_t workspace_bound(const KdaProblem& problem, const Target& target) {
  const Options& options = target.options;
  const int64_t chunks = problem.total_tokens / kChunkTokens;
  double records = 0;
  if (options.splits > 1) {
    records = fk::min(double(problem.batch) * options.splits, double(chunks)) * problem.heads;
  } else if (!options.splits && !options.batch_invariant &&
             problem.likely_tokens > kShortestSegment) {
    records = fk::min(double(problem.total_tokens / kShortestSegment) * problem.heads,
                      double(kMostRecordsPerMultiprocessor * target.device.multiprocessors));
  }
  const Segments config = segments_of(problem, problem.likely_tokens);
  const double bytes = records * config.rows * config.dim * sizeof(float);
  if (bytes > 0x1p36) {
    bad_value("this call is too large to split as asked: it would need ", bytes,
              " bytes of workspace");
  }
  return uint64_t(bytes);
}

// Finds the quickest way to fill the GPU: blocks that share a head's rows each prepare all of its
// chunks, and segments take about 2.6 times the work.
class ChunkPlanner {
 public:
  ChunkPlanner(const KdaProblem& problem, const Target& target, const Overrides& overrides)
      : problem_(problem),
        target_(target),
        overrides_(overrides),
        tuning_(target.tuning.kda),
        dim_(padded_dim(problem)),
        longest_(fk::max<int64_t>(likely_longest(problem), 1)),
        sequences_(fk::min(fk::max<int64_t>(ceil_div(problem.total_tokens, longest_), 1),
                           problem.batch)) {}

  void plan(KdaDecision& decision) const {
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
    add_steps(*best.team, segments_of(problem_, best.segment_tokens), decision);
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
    return launch((count - 1) * value_blocks + (count - 2) * blocks_for(dim_, team)) +
           tuning_.block_nanoseconds + double(count - 2) * tuning_.compose_nanoseconds +
           launch(count * value_blocks);
  }

  void add_steps(const ChunkTeam& team, const Segments& segments, KdaDecision& decision) const {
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
    const KdaConfig config{segments,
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
    const auto add_chunks = [&](int64_t items, int map_blocks) {
      KdaDecision::Step& step = decision.steps[decision.step_count++];
      step = {{Group::kda_mma, variant, items * problem_.heads * (config.value_blocks + map_blocks),
               (config.recurring_warps + config.preparing_warps) * kWarpSize,
               kChunkHeaderBytes + stages * stage_bytes},
              config};
      step.config.map_blocks = map_blocks;
    };
    if (segments.records) add_chunks(segments.records, blocks_for(dim_, team));
    if (segments.records && problem_.max_tokens > 2 * int64_t{segments.segment_tokens}) {
      const int64_t blocks =
          int64_t{segments.records} * problem_.heads * segments.value_rows / kComposeRows;
      decision.steps[decision.step_count++] = {
          {Group::kda_mma, compose_variant(dim_), blocks, 2 * dim_, 0}, config};
    }
    add_chunks(segments.records + problem_.sequences(), 0);
  }

  const KdaProblem& problem_;
  const Target& target_;
  const Overrides overrides_;
  const KdaTuning& tuning_;
  const int dim_;
  const int64_t longest_, sequences_;  // as if all were that long
};

void plan_simt(const KdaProblem& problem, bool is_step, KdaDecision& decision) {
  const int size = problem.dim() <= 64 ? 0 : problem.dim() <= 128 ? 1 : 2;
  KdaDecision::Step& step = decision.steps[decision.step_count++];
  step.config.value_blocks = ceil_div(problem.value_dim(), kda_simt_rows(64 << size));
  step.launch = {Group::kda_simt, size + (is_step ? kKdaSimtDims : 0),
                 problem.sequences() * problem.heads * step.config.value_blocks, kKdaSimtThreads,
                 0};
}

}  // namespace

KdaDecision select_kda(const KdaProblem& problem, const Target& target) {
  KdaDecision decision{};
  decision.tier = Tier::kSimt;
  if (problem.is_empty()) return decision;
  decision.workspace_bytes = workspace_bound(problem, target);

  // With batch_invariant, one token must give the same bits beside a prompt as in a batch of steps.
  const bool is_step =
      problem.likely_tokens <= 1 && !target.options.batch_invariant && target.allows(Tier::kSimt);
  decision.refusal = target.refusal(
      Group::kda_mma, Tier::kMma,
      is_step ? "a single token is quicker on the step kernel" : chunk_refusal(problem, target));
  if (!decision.refusal) {
    decision.tier = Tier::kMma;
    decision.row = target.tuned_row(problem);
    ChunkPlanner(problem, target, decision.row ? decision.row->overrides : Overrides{})
        .plan(decision);
    return decision;
  }
  if (const char* refusal = target.refusal(Group::kda_simt, Tier::kSimt, nullptr)) {
    target.fail_without_kernel(
        "kda", concat(target.allows(Tier::kMma) ? concat(" kda_mma: ", decision.refusal, ".") : "",
                      target.allows(Tier::kSimt) ? concat(" kda_simt: ", refusal, ".") : ""));
  }
  if (target.expects_tensor_cores() && !is_step && problem.q.layout.format != Type::kF32) {
    decision.fallback = decision.refusal;
  }
  target.check_strict("kda", decision.fallback);
  plan_simt(problem, is_step, decision);
  return decision;
}

std::string kernel_name(const KdaDecision& decision) {
  if (decision.step_count == 0) return "none";
  const int variant = decision.steps[decision.step_count - 1].launch.variant;
  if (decision.tier == Tier::kSimt) {
    return concat(variant < kKdaSimtDims ? "kda_simt_k" : "kda_simt_step_k",
                  64 << variant % kKdaSimtDims);
  }
  const ChunkLayout& layout = kChunkLayouts[variant / 4];
  return concat("kda_mma_k", layout.dim, "_r", layout.warp_rows, variant & 2 ? "_bf16" : "_fp16",
                variant & 1 ? "_bounded" : "");
}

}  // namespace fatattn
