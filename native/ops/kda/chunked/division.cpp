#include "ops/kda/chunked/division.h"

namespace fatattn {
namespace {

constexpr int kMostSegments = 64;
constexpr double kOverrideDiscount = 1e-6;  // no other team is that much quicker
constexpr int kLikelyTail = 6 * kChunkTokens;
// Of the exact course's time. Most layers have a head that remembers, and pay for the survey too.
constexpr double kMostTimeByTails = 0.85;

// Without a bound, lengths are taken to spread evenly from nothing.
int64_t likely_longest(const KdaProblem& problem) {
  return problem.knows_longest ? problem.likely_tokens
                               : 2 * problem.total_tokens / (problem.batch + 1);
}

}  // namespace

Divider::Divider(const KdaProblem& problem, const TunedTarget& target, const Overrides& overrides,
                 std::span<const ChunkTeam> teams, int chunk_tokens)
    : problem_(problem),
      target_(target),
      overrides_(overrides),
      tuning_(target.tuning(kKdaTuning)),
      teams_(teams),
      chunk_tokens_(chunk_tokens),
      dim_(padded_dim(problem)),
      longest_(fk::max<int64_t>(likely_longest(problem), 1)),
      sequences_(
          fk::min(fk::max<int64_t>(ceil_div(problem.total_tokens, longest_), 1), problem.batch)) {}

Division Divider::exact() const {
  const int splits = target_.options.splits;
  const double records = most_records(problem_, target_);
  Division best;
  if (splits > 1 && dim_ <= kMostCutDim) {
    // Shorter segments would outnumber the records in the workspace.
    const int64_t mean = ceil_div(problem_.total_tokens, fk::max<int64_t>(problem_.batch, 1));
    consider(best, segment_length(fk::max(problem_.likely_tokens, mean), splits));
    return best;
  }
  consider(best, problem_.likely_tokens);
  const int most = fk::min(value_or(overrides_.splits, kMostSegments), kMostSegments);
  for (int count = 3; count <= most; count += overrides_.splits ? 1 : 1 + count / 16) {
    const int64_t length = segment_length(longest_, count);
    if (!is_allowed(length, records)) break;
    if (overrides_.splits) best = {};
    consider(best, length);
  }
  return best;
}

std::optional<Division> Divider::by_tails(const Division& otherwise) const {
  // Of gates for whole heads, some always remember for long.
  if (problem_.has_scalar_gate || target_.options.splits) return std::nullopt;
  const double records = 2 * most_records(problem_, target_);  // these hold no map
  Division best{.nanoseconds = kMostTimeByTails * otherwise.nanoseconds};
  for (int wanted = 2; wanted <= kMostSegments; wanted += 1 + wanted / 16) {
    const int64_t length = segment_length(longest_, wanted);
    if (!is_allowed(length, records)) break;
    for (const ChunkTeam& team : teams_) {
      if (kChunkLayouts[team.layout].dim != dim_) continue;
      const double all = waves(ceil_div(longest_, length) * blocks_for(problem_.value_dim(), team));
      const double time =
          tuning_.survey_nanoseconds + all * block_nanoseconds(team, length + kLikelyTail);
      if (time >= best.nanoseconds) continue;
      const auto spare_chunks = int64_t((otherwise.nanoseconds - time) / all / team.nanoseconds);
      best = {&team, length, time, int(fk::min(length, kLikelyTail + spare_chunks * kChunkTokens))};
    }
  }
  return best.team ? std::optional(best) : std::nullopt;
}

int64_t Divider::segment_length(int64_t tokens, int count) const {
  return round_up(ceil_div(tokens, count), chunk_tokens_);
}

bool Divider::is_allowed(int64_t segment_tokens, double records) const {
  return segment_tokens >= fk::max(kShortestSegment, tuning_.min_segment_chunks * kChunkTokens) &&
         records > 0 && double(problem_.total_tokens / segment_tokens) * problem_.heads <= records;
}

double Divider::waves(int64_t blocks_per_head) const {
  return double(
      ceil_div(sequences_ * problem_.heads * blocks_per_head, target_.device.multiprocessors));
}

double Divider::block_nanoseconds(const ChunkTeam& team, int64_t tokens) const {
  return double(ceil_div(tokens, kChunkTokens)) * team.nanoseconds + tuning_.block_nanoseconds;
}

double Divider::exact_nanoseconds(const ChunkTeam& team, int64_t segment_tokens) const {
  const int64_t tokens = fk::clamp<int64_t>(segment_tokens, 1, longest_);
  const int64_t count = ceil_div(longest_, tokens);
  const int value_blocks = blocks_for(problem_.value_dim(), team);
  const double block = block_nanoseconds(team, tokens), last = waves(count * value_blocks) * block;
  if (count == 1) return last;
  return waves((count - 1) * value_blocks + (count - 2) * blocks_for(dim_, team)) * block +
         double(count - 2) * tuning_.compose_nanoseconds + tuning_.block_nanoseconds + last;
}

void Divider::consider(Division& best, int64_t segment_tokens) const {
  for (const ChunkTeam& team : teams_) {
    if (kChunkLayouts[team.layout].dim != dim_) continue;
    const double time = exact_nanoseconds(team, segment_tokens) *
                        (block_rows(team) == overrides_.tile_rows ? kOverrideDiscount : 1);
    if (!best.team || time < best.nanoseconds) best = {&team, segment_tokens, time};
  }
}

}  // namespace fatattn
