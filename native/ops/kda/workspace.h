// The workspace. Its size is the operation's, so that no kernel or tuning can change it.
#pragma once

#include "ops/kda/params.h"
#include "tuning/tuned_target.h"

namespace fatattn {

// No tuning row may pass these, so that a queried workspace stays large enough.
constexpr int kMostRecordsPerMultiprocessor = 2;  // counting each head's
constexpr int kShortestSegment = 4 * kChunkTokens;

inline int padded_dim(const KdaProblem& problem) {
  return problem.dim() <= 64 ? 64 : problem.dim() <= 128 ? 128 : 256;
}

inline Segments segments_of(const KdaProblem& problem, int64_t segment_tokens) {
  const int dim = padded_dim(problem), value_rows = round_up(problem.value_dim(), kComposeRows);
  const bool is_cut = problem.batch && segment_tokens < problem.likely_tokens;
  return {is_cut ? int32_t(segment_tokens) : 1,
          is_cut ? int32_t(problem.total_tokens / segment_tokens) : 0,
          dim,
          value_rows,
          value_rows + fk::max(dim, value_rows),
          nullptr};
}

// Counting each head's. It never shrinks as the batch or the lengths grow.
inline double most_records(const KdaProblem& problem, const TunedTarget& target) {
  const Options& options = target.options;
  const int64_t chunks = problem.total_tokens / kChunkTokens;
  if (problem.dim() > kMostCutDim) return 0;
  if (options.splits > 1)
    return fk::min(double(problem.batch) * options.splits, double(chunks)) * problem.heads;
  if (options.splits || options.batch_invariant || problem.likely_tokens <= kShortestSegment)
    return 0;
  return fk::min(double(problem.total_tokens / kShortestSegment) * problem.heads,
                 double(kMostRecordsPerMultiprocessor * target.device.multiprocessors));
}

// A row for each record holds the tails, and the records follow.
inline uint64_t workspace_bound(const KdaProblem& problem, const TunedTarget& target) {
  const Segments segments = segments_of(problem, problem.likely_tokens);
  const double bytes =
      most_records(problem, target) * (1 + segments.rows) * segments.dim * sizeof(float);
  if (bytes > 0x1p36) {
    bad_value("this call is too large to split as asked: it would need ", bytes,
              " bytes of workspace");
  }
  return uint64_t(bytes);
}

}  // namespace fatattn
