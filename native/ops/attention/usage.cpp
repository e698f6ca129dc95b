#include "ops/attention/usage.h"

#include "fatkernels/runtime/error.h"

namespace fatattn {

namespace {

Traffic traffic_of(const AttentionProblem& problem) {
  if (problem.is_empty()) return {};
  double queries = 0, keys = 0, requests = 0;
  for (int64_t index = 0; index < problem.batch; ++index) {
    const auto request = problem.request(index);
    if (request.queries == 0) continue;
    const auto seen = problem.visible<int64_t>(request, 0, request.queries - 1);
    queries += double(request.queries);
    keys += double(seen.end - seen.begin);
    ++requests;
  }
  const double query_bytes =
      bytes_of(problem.q.layout) + bytes_of(problem.q_rope.layout) + bytes_of(problem.out.layout);
  const double key_bytes = bytes_of(problem.k.layout) +
                           bytes_of(problem.is_latent ? problem.k_rope.layout : problem.v.layout);
  return {queries * problem.heads * query_bytes + keys * problem.kv_heads * key_bytes,
          keys / fk::max(requests, 1.0)};
}

}  // namespace

CallShape shape_of(const AttentionProblem& problem) {
  const bool is_packed = problem.cu_seqlens_q && problem.likely_queries > 0;
  return {operation_of(problem),
          problem.q.layout.format,
          problem.k.layout.format,
          problem.v.layout.format,
          problem.heads,
          problem.kv_heads,
          problem.dim() + problem.rope_dim(),
          problem.value_dim(),
          is_packed
              ? fk::min(problem.batch, ceil_div(problem.packed_queries, problem.likely_queries))
              : problem.batch,
          problem.likely_queries,
          fk::min(problem.likely_keys, problem.window_left + problem.likely_queries)};
}

Usage usage_of(Operation, const AttentionProblem& problem) {
  return {shape_of(problem),
          problem.page_table ? problem.page_size : 0,
          problem.window_right == 0,
          nullptr,
          {{problem.kv_lens, problem.batch},
           {problem.cu_seqlens_q, problem.batch + 1},
           {problem.cu_seqlens_k, problem.batch + 1}},
          [known = problem](const std::vector<Usage::Vector>& vectors) mutable {
            known.kv_lens = vectors[0].indices;
            known.cu_seqlens_q = vectors[1].indices;
            known.cu_seqlens_k = vectors[2].indices;
            return traffic_of(known);
          }};
}

std::string describe(const AttentionProblem& problem) {
  return concat(problem.is_latent ? "mla:       batch " : "attention: batch ", problem.batch,
                ", up to ", problem.likely_queries, " queries and ", problem.likely_keys,
                " keys, heads ", problem.heads, "/", problem.kv_heads, ", head size ",
                problem.dim() + problem.rope_dim(), "/", problem.value_dim(), ", q ",
                name_of(problem.q.layout.format), ", k ", name_of(problem.k.layout.format), ", v ",
                name_of(problem.v.layout.format),
                problem.page_table ? concat(", pages of ", problem.page_size) : "", "\n");
}

}  // namespace fatattn
