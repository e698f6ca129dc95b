#include "ops/attention/common/split_plan.h"

#include "fatkernels/runtime/error.h"

namespace fatattn {
namespace {

constexpr int kInvariantMinTiles = 16;
constexpr int kMatchedRangePercent = 85;
constexpr int64_t kLongestLine = int64_t{1} << 29;  // kernels count places on it in 32 bits

double slot_bytes(const AttentionProblem& problem, int64_t queries) {
  return double(queries) * problem.heads * KeySplit::floats_per_record(problem.value_dim()) * 4;
}

// Depends on the model's shape and on nothing about the batch.
int invariant_parts(const AttentionProblem& problem) {
  const int64_t useful = ceil_div(most_tiles(problem, kStepQueries), kInvariantMinTiles);
  return int(fk::clamp<int64_t>(
      useful, 1,
      fk::clamp(problem.is_latent ? 1024 / problem.heads : 256 / problem.kv_heads, 4, 64)));
}

// Whatever the lengths are.
bool fits_line(const AttentionProblem& problem, const KeySplit& split) {
  const int64_t keys = fk::min(problem.max_keys, problem.window_left + problem.max_queries);
  return problem.batch * split.cost(int32_t(ceil_div(keys, kTileKeys))) < kLongestLine;
}

}  // namespace

int64_t most_tiles(const AttentionProblem& problem, int64_t queries) {
  return ceil_div(fk::min(problem.likely_keys, problem.window_left + queries), kTileKeys);
}

bool split_as_asked(const Pass& pass, const TunedTarget& target, KeySplit& split) {
  const AttentionProblem& problem = pass.problem;
  const Options& options = target.options;
  if (!options.splits && !options.batch_invariant) return false;
  split.parts = Divisor(options.splits                            ? options.splits
                        : pass.is_short && problem.fits_32_bits() ? invariant_parts(problem)
                                                                  : 1);
  split.min_tiles = Divisor(options.splits ? 1 : kInvariantMinTiles);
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

int stream_k_ranges(int64_t batch, int most) {
  const int64_t matched = batch <= most ? most / batch * batch : batch / ceil_div(batch, most);
  const bool divides = batch <= most || batch % ceil_div(batch, most) == 0;
  return divides && matched * 100 >= most * kMatchedRangePercent ? int(matched) : most;
}

void split_freely(const Pass& pass, const TunedTarget& target, SplitLimits limits,
                  KeySplit& split) {
  const AttentionProblem& problem = pass.problem;
  const int64_t batch = problem.batch;
  if (pass.overrides.splits && limits.most_parts) {
    // Still by stream-K, which balances lengths that the tuning never saw. A range takes two slots.
    const double fitting =
        double(partial_bytes(problem, target)) / (2 * slot_bytes(problem, split.planned_queries));
    limits = {int(fk::clamp(double(batch) * pass.overrides.splits, 1.0, fk::max(fitting, 1.0))),
              pass.overrides.splits, 1, limits.segment_cost};
  }
  const int ranges = limits.most_parts ? stream_k_ranges(batch, limits.most_parts) : 0;
  split.min_tiles = Divisor(limits.min_tiles);
  split.segment_cost = limits.segment_cost;
  split.fair_parts = Divisor(int(fk::max<int64_t>(ranges / batch, 1)));
  const int64_t cost = batch * split.cost(int32_t(most_tiles(problem, split.planned_queries)));
  // Splits are quicker to find, and balance as well when no request can be longer than another.
  const bool is_even = batch == 1 || (!problem.has_varying_lengths() && ranges % batch == 0);
  split.is_stream_k = ranges && !is_even && fits_line(problem, split);
  if (!split.is_stream_k) {
    return plan_split_kv(problem, target, fk::min(limits.most_parts / batch, limits.most_splits),
                         split);
  }
  const int64_t useful = ceil_div(cost, limits.min_tiles + limits.segment_cost);
  split.parts = Divisor(int(fk::min<int64_t>(ranges, useful)));
}

uint64_t partial_bytes(const AttentionProblem& problem, const TunedTarget& target) {
  const Options& options = target.options;
  const int64_t short_queries = fk::min<int64_t>(problem.likely_queries, kStepQueries);
  double bytes;
  if (options.splits || options.batch_invariant) {
    const int parts = options.splits ? options.splits : invariant_parts(problem);
    const int64_t queries = options.splits ? problem.likely_queries : short_queries;
    bytes = parts == 1 ? 0 : double(problem.batch) * parts * slot_bytes(problem, queries);
  } else {
    // Two slots for each resident block's rows.
    bytes = 2.0 * kMostBlocksPerMultiprocessor * target.device.multiprocessors *
            double(fk::min<int64_t>(
                problem.group * fk::min<int64_t>(problem.likely_queries, kMostDecodeRows),
                kMostDecodeRows)) *
            KeySplit::floats_per_record(problem.value_dim()) * 4;
  }
  // Past this, slots and records could no longer be counted in 32 bits.
  if (bytes > 0x1p36 || (options.splits > 1 && !problem.fits_32_bits())) {
    bad_value("this call is too large to split as asked: it would need ", bytes,
              " bytes of workspace");
  }
  return uint64_t(bytes);
}

}  // namespace fatattn
