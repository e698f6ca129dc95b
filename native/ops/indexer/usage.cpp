#include "ops/indexer/kernels.h"

namespace fatattn {
namespace {

Traffic traffic_of(const IndexerProblem& problem) {
  double keys = 0, requests = 0;
  for (int32_t request = 0; request < problem.batch; ++request) {
    const auto sequence = problem.sequence(request);
    if (sequence.queries == 0) continue;
    keys += problem.seen(sequence, sequence.queries - 1);
    ++requests;
  }
  const double query_bytes = problem.heads * (kIndexDim + 4.0) + 4.0 * problem.top;
  return {problem.rows * query_bytes + keys * problem.pool.token_bytes(),
          keys / fk::max(requests, 1.0)};
}

}  // namespace

CallShape shape_of(const IndexerProblem& problem) {
  return {Operation::kSelectKeys,
          Type::kE4m3,
          Type::kDsIndex,
          Type::kNone,
          problem.heads,
          0,
          kIndexDim,
          problem.top,
          fk::min(problem.batch, ceil_div(problem.rows, fk::max(problem.likely_queries, 1))),
          problem.likely_queries,
          problem.max_keys};
}

Usage usage_of(Operation, const IndexerProblem& problem) {
  // A log copies vectors: each request's length, or its last query's, or all packed queries'.
  const bool is_by_token = problem.has_length_per_query && problem.cu_seqlens_q;
  Indices vector = problem.lengths;
  if (!is_by_token) {
    if (vector.data && problem.rows) vector.data += (problem.max_queries - 1) * vector.stride;
    vector.stride = std::exchange(vector.row_stride, 0);
  }
  return {shape_of(problem),
          problem.pool.page_size,
          true,
          nullptr,
          {{vector, !problem.rows ? 0
                    : is_by_token ? problem.rows
                                  : problem.batch},
           {problem.cu_seqlens_q, problem.batch + 1}},
          [known = problem, is_by_token](const std::vector<Usage::Vector>& vectors) mutable {
            known.lengths = vectors[0].indices;
            if (!is_by_token) known.lengths.row_stride = std::exchange(known.lengths.stride, 0);
            known.cu_seqlens_q = vectors[1].indices;
            return traffic_of(known);
          }};
}

std::string describe(const IndexerProblem& problem) {
  return concat("select:    batch ", problem.batch, ", up to ", problem.likely_queries,
                " queries and ", problem.max_keys, " keys, heads ", problem.heads, ", top ",
                problem.top, ", pages of ", problem.pool.page_size, "\n");
}

}  // namespace fatattn
