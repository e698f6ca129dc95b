#include "ops/attention/common/split_plan.h"

#include "fatkernels/runtime/error.h"

namespace fatattn {
namespace {

constexpr int kInvariantMinTiles = 16;
constexpr int kMatchedSharePercent = 85;
constexpr int64_t kLongestLine = int64_t{1} << 29;  // kernels count places on it in 32 bits

double slot_bytes(const AttentionProblem& problem, int64_t queries) {
  return double(queries) * problem.heads * KeySplit::floats_per_record(problem.value_dim()) * 4;
}

// Depends on the model's shape and on nothing about the batch.
int invariant_parts(const AttentionProblem& problem) {
  const int64_t useful = ceil_div(most_tiles(problem, kStepQueries), kInvariantMinTiles);
  return int(clamped<int64_t>(
      useful, 1,
      clamped(problem.is_latent ? 1024 / problem.heads : 256 / problem.kv_heads, 4, 64)));
}

// Whatever the lengths are.
bool fits_line(const AttentionProblem& problem, const KeySplit& split) {
  const int64_t keys = smaller(problem.max_keys, problem.window_left + problem.max_queries);
  return problem.batch * split.cost(int32_t(ceil_div(keys, kTileKeys))) < kLongestLine;
}

}  // namespace

int64_t most_tiles(const AttentionProblem& problem, int64_t queries) {
  return ceil_div(smaller(problem.likely_keys, problem.window_left + queries), kTileKeys);
}

bool split_as_asked(const AttentionProblem& problem, const Target& target, Pass& pass) {
  KeySplit& split = pass.split;
  const Options& options = target.options;
  if (!options.splits && !options.batch_invariant) return false;
  split.parts = Divisor(options.splits                            ? options.splits
                        : pass.is_short && problem.fits_32_bits() ? invariant_parts(problem)
                                                                  : 1);
  split.min_tiles = Divisor(options.splits ? 1 : kInvariantMinTiles);
  return true;
}

void split_into_pieces(const AttentionProblem& problem, const Target& target, int64_t wanted,
                       KeySplit& split) {
  const double fitting = double(partial_bytes(problem, target)) /
                         (double(problem.batch) * slot_bytes(problem, split.planned_queries));
  const int64_t useful =
      ceil_div(most_tiles(problem, split.planned_queries), split.min_tiles.value());
  const int64_t parts = smaller(smaller(wanted, useful), int64_t(fitting));
  split.parts = Divisor(problem.fits_32_bits() ? larger(int(parts), 1) : 1);
}

int share_count(int64_t batch, int most) {
  const int64_t matched = batch <= most ? most / batch * batch : batch / ceil_div(batch, most);
  const bool divides = batch <= most || batch % ceil_div(batch, most) == 0;
  return divides && matched * 100 >= most * kMatchedSharePercent ? int(matched) : most;
}

void split_freely(const AttentionProblem& problem, const Target& target, SplitWishes wishes,
                  Pass& pass) {
  KeySplit& split = pass.split;
  const int64_t batch = problem.batch;
  if (pass.choice.splits && wishes.most_parts) {
    // Still by shares, which balance lengths that the tuning never saw. Each takes two slots.
    const double fitting =
        double(partial_bytes(problem, target)) / (2 * slot_bytes(problem, split.planned_queries));
    wishes = {int(clamped(double(batch) * pass.choice.splits, 1.0, larger(fitting, 1.0))),
              pass.choice.splits, 1, wishes.segment_cost};
  }
  const int shares = wishes.most_parts ? share_count(batch, wishes.most_parts) : 0;
  split.min_tiles = Divisor(wishes.min_tiles);
  split.segment_cost = wishes.segment_cost;
  split.fair_parts = Divisor(int(larger<int64_t>(shares / batch, 1)));
  const int64_t cost = batch * split.cost(int32_t(most_tiles(problem, split.planned_queries)));
  // Pieces are quicker to find, and balance as well when no request can be longer than another.
  const bool is_even = batch == 1 || (!problem.has_varying_lengths() && shares % batch == 0);
  split.by_shares = shares && !is_even && fits_line(problem, split);
  if (!split.by_shares) {
    return split_into_pieces(problem, target,
                             smaller(wishes.most_parts / batch, wishes.most_pieces), split);
  }
  const int64_t useful = ceil_div(cost, wishes.min_tiles + wishes.segment_cost);
  split.parts = Divisor(int(smaller<int64_t>(shares, useful)));
}

uint64_t partial_bytes(const AttentionProblem& problem, const Target& target) {
  const Options& options = target.options;
  const int64_t short_queries = smaller<int64_t>(problem.likely_queries, kStepQueries);
  double bytes;
  if (options.splits || options.batch_invariant) {
    const int parts = options.splits ? options.splits : invariant_parts(problem);
    const int64_t queries = options.splits ? problem.likely_queries : short_queries;
    bytes = parts == 1 ? 0 : double(problem.batch) * parts * slot_bytes(problem, queries);
  } else {
    // Two slots for each resident block's rows.
    bytes = 2.0 * kMostBlocksPerMultiprocessor * target.device.multiprocessors *
            double(smaller<int64_t>(
                problem.group * smaller<int64_t>(problem.likely_queries, kMostDecodeRows),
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
