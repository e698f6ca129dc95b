#include "ops/attention/common/split_plan.h"

#include "common/line.h"
#include "fatkernels/runtime/error.h"
#include "ops/attention/common/constraints.h"

namespace fatattn {
namespace {

constexpr int kMostInvariantParts = 64, kMostSegmentCost = 64;
constexpr double kInvariantBytes = 250e6;  // of slots that are reused, for one token a request
constexpr double kMatchedRangeShare = 0.85;
constexpr int64_t kLongestLine = int64_t{1} << 29;  // kernels count places on it in 32 bits
constexpr int kMostPositionBits = 10;
constexpr int kFewestGangPlaces = kGangWidth * (kGangWidth + 1) / 2;  // for a range on each line

// A block that takes such parts one after another loses about a fifth of its time between them.
int invariant_min_tiles(const AttentionProblem& problem) {
  return (problem.is_latent ? 768 : 512) / kTileKeys;
}

double slot_bytes(const AttentionProblem& problem, int64_t queries) {
  return double(queries) * problem.heads * KeySplit::floats_per_slot_record(problem.value_dim()) *
         4;
}

// The most ranges that reuse their slots under batch_invariant. Zero for shapes and types that the
// kernels with stream-K do not take.
int invariant_ranges(const AttentionProblem& problem, const TunedTarget& target) {
  const int multiprocessors = target.device.multiprocessors;
  if (!problem.is_latent) {
    const bool is_decoded = fk::max(problem.dim(), problem.value_dim()) <= 256 &&
                            problem.dim() % kVec8 == 0 && problem.value_dim() % kVec8 == 0 &&
                            (target.allows(Tier::kMma) || target.allows(Tier::kSimt));
    return is_decoded ? fk::max(2 * multiprocessors / problem.kv_heads, 1) : 0;
  }
  const bool is_taken = !latent_shape_refusal(problem) && target.sm >= 80 &&
                        (target.allows(Tier::kMma) || target.allows(Tier::kWgmma)) &&
                        !target.options.allow_unverified;
  return is_taken ? fk::max(multiprocessors / ceil_div(problem.heads, 64), 1) : 0;
}

// Depends on the model's shape and on nothing about the batch.
int invariant_parts(const AttentionProblem& problem, int ranges) {
  const int64_t useful = most_tiles(problem, kStepQueries) / invariant_min_tiles(problem);
  int most = problem.is_latent ? 1024 / problem.heads : 256 / problem.kv_heads;
  if (ranges)
    most = int(fk::min<double>(most, kInvariantBytes / (2 * ranges * slot_bytes(problem, 1))));
  return int(fk::clamp<int64_t>(useful, 1, fk::clamp(most, 4, kMostInvariantParts)));
}

// Whatever the lengths are.
int64_t longest_tiles(const AttentionProblem& problem) {
  return ceil_div(fk::min(problem.max_keys, problem.window_left + problem.max_queries), kTileKeys);
}

bool fits_line(const AttentionProblem& problem, const KeySplit& split) {
  return problem.batch * split.cost(int32_t(longest_tiles(problem))) < kLongestLine;
}

bool fits_invariant_line(const AttentionProblem& problem) {
  const double overhead = kMostInvariantParts * kMostSegmentCost;
  return double(problem.batch) * (double(longest_tiles(problem)) + overhead) < kLongestLine;
}

}  // namespace

int64_t most_tiles(const AttentionProblem& problem, int64_t queries) {
  return ceil_div(fk::min(problem.likely_keys, problem.window_left + queries), kTileKeys);
}

bool split_as_asked(const Pass& pass, const TunedTarget& target, KeySplit& split, int ranges,
                    int segment_cost) {
  const AttentionProblem& problem = pass.problem;
  const Options& options = target.options;
  if (!options.splits && !options.batch_invariant) return false;
  split.min_tiles = Divisor(options.splits ? 1 : invariant_min_tiles(problem));
  split.spare_tiles = split.min_tiles.value() - 1;
  split.parts = Divisor(value_or(options.splits, 1));
  const int most_ranges = invariant_ranges(problem, target);
  // Where slots are reused, the workspace lacks room for another kernel to split every request.
  if (options.splits || !pass.is_short || !problem.fits_32_bits() || (most_ranges && !ranges))
    return true;

  split.parts = split.fair_parts = Divisor(invariant_parts(problem, most_ranges));
  ranges = fk::min(ranges, most_ranges);
  if (ranges && problem.batch * split.parts.value() > 2 * ranges && fits_invariant_line(problem)) {
    split.is_stream_k = split.keeps_splits = true;
    split.parts = Divisor(ranges);
    split.segment_cost = fk::min(segment_cost, kMostSegmentCost);
  }
  return true;
}

void plan_split_kv(const AttentionProblem& problem, const TunedTarget& target, int64_t wanted,
                   KeySplit& split) {
  const double fitting = double(partial_bytes(problem, target)) /
                         (double(problem.batch) * slot_bytes(problem, split.planned_queries));
  const int64_t useful =
      ceil_div(most_tiles(problem, split.planned_queries), split.min_tiles.value());
  const int64_t parts = fk::min(fk::min(wanted, useful), int64_t(fitting));
  split.parts = Divisor(problem.fits_32_bits() ? fk::max(int(parts), 1) : 1);
}

int stream_k_ranges(int64_t batch, int most) { return even_gangs(batch, most, kMatchedRangeShare); }

void split_freely(const Pass& pass, const TunedTarget& target, SplitLimits limits,
                  KeySplit& split) {
  const AttentionProblem& problem = pass.problem;
  const int64_t batch = problem.batch;
  if (pass.overrides.splits) {
    // Still by stream-K, which balances lengths that the tuning never saw. A range takes two slots.
    const double fitting =
        double(partial_bytes(problem, target)) / (2 * slot_bytes(problem, split.planned_queries));
    limits = {int(fk::clamp(double(batch) * pass.overrides.splits, 1.0, fk::max(fitting, 1.0))),
              pass.overrides.splits, 1, limits.segment_cost, 0};
  }
  const int ranges = stream_k_ranges(batch, limits.most_parts);
  split.min_tiles = Divisor(limits.min_tiles);
  split.segment_cost = limits.segment_cost;
  split.snap = fk::min(limits.snap, limits.segment_cost);
  split.fair_parts = Divisor(int(fk::max<int64_t>(ranges / batch, 1)));
  const int64_t cost = batch * split.cost(int32_t(most_tiles(problem, split.planned_queries)));
  // Splits are quicker to find, and balance as well when no request can be longer than another.
  const bool is_even = batch == 1 || (!problem.has_varying_lengths() && ranges % batch == 0);
  split.is_stream_k = !is_even && fits_line(problem, split);
  if (!split.is_stream_k) {
    return plan_split_kv(problem, target, fk::min(limits.most_parts / batch, limits.most_splits),
                         split);
  }
  const int64_t useful = ceil_div(cost, limits.min_tiles + limits.segment_cost);
  split.parts = Divisor(int(fk::min<int64_t>(ranges, useful)));
}

GangPlan tiling_of(const AttentionProblem& problem, int block_rows, int tile_keys) {
  GangPlan plan{};
  plan.group = Divisor(problem.group);
  plan.block_rows = Divisor(block_rows);
  plan.tile_keys = Divisor(tile_keys);
  plan.kv_heads = Divisor(problem.kv_heads);
  return plan;
}

int32_t plan_gangs(const Pass& pass, const TunedTarget& target, int places, GangCosts costs,
                   GangPlan& plan) {
  const AttentionProblem& problem = pass.problem;
  const int block_rows = plan.block_rows.value();
  const int32_t slot_floats =
      int32_t(fk::min<int64_t>(block_rows, pass.max_queries * problem.group)) *
      KeySplit::floats_per_slot_record(problem.value_dim());
  places = int(fk::min<uint64_t>(places, partial_bytes(problem, target) / (8 * slot_floats)));

  const double tokens = problem.cu_seqlens_q ? double(problem.packed_queries)
                                             : double(problem.batch) * double(problem.max_queries);
  const double units =
      (tokens * problem.group / block_rows + double(problem.batch)) * problem.kv_heads;
  const double keys = double(longest_tiles(problem)) * kTileKeys + costs.item;
  int bits = 4;
  while (bits <= kMostPositionBits && units * (keys / (1 << bits) + 1) >= kLongestLine) ++bits;
  if (bits > kMostPositionBits || places < kFewestGangPlaces) return slot_floats;

  const auto positions = [bits](int cost) { return ceil_div(cost, 1 << bits); };
  plan.places = places;
  plan.position_bits = bits;
  plan.slope = fk::max((kGangWidth * block_rows << kSlopeBits) / problem.heads, 1);
  plan.inverse_slope = float(1 << kSlopeBits) / float(plan.slope);
  plan.item_cost = positions(costs.item);
  plan.combine_cost = positions(costs.combine);
  plan.snap = positions(costs.snap);
  plan.least_range = positions(costs.least_part + costs.item);
  return slot_floats;
}

uint64_t partial_bytes(const AttentionProblem& problem, const TunedTarget& target) {
  const Options& options = target.options;
  double bytes;
  if (options.splits) {
    bytes = options.splits == 1 ? 0
                                : double(problem.batch) * options.splits *
                                      slot_bytes(problem, problem.likely_queries);
  } else if (options.batch_invariant) {
    const int ranges = invariant_ranges(problem, target), parts = invariant_parts(problem, ranges);
    const int64_t sets = ranges && fits_invariant_line(problem)
                             ? fk::min<int64_t>(problem.batch, 2 * ranges)
                             : problem.batch;
    bytes = parts == 1
                ? 0
                : double(sets) * parts *
                      slot_bytes(problem, fk::min<int64_t>(problem.likely_queries, kStepQueries));
  } else {
    // Two slots for the rows of each resident block.
    const int64_t each =
        problem.group * fk::min<int64_t>(problem.likely_queries, kMostResidentRows);
    const int64_t rows = fk::max(
        kMostBlocksPerMultiprocessor * each,
        fk::min<int64_t>(kMostSmallBlocks * each, kMostBlocksPerMultiprocessor * kMostDecodeRows));
    const int most_rows = problem.value_dim() > 128 ? kMostResidentRows / 2 : kMostResidentRows;
    bytes = 2.0 * target.device.multiprocessors * double(fk::min<int64_t>(rows, most_rows)) *
            KeySplit::floats_per_slot_record(problem.value_dim()) * 4;
  }
  // Past this, slots and records could no longer be counted in 32 bits.
  if (bytes > 0x1p36 || (options.splits > 1 && !problem.fits_32_bits())) {
    bad_value("this call is too large to split as asked: it would need ", bytes,
              " bytes of workspace");
  }
  return uint64_t(bytes);
}

}  // namespace fatattn
