#include "ops/gather/usage.h"

#include "fatkernels/runtime/error.h"
#include "ops/attention/usage.h"

namespace fatattn {

CallShape shape_of(const GatherProblem& problem) {
  CallShape shape = shape_of(static_cast<const AttentionProblem&>(problem));
  shape.operation = operation_of(problem);
  shape.k_format = shape.v_format = problem.pool().format;
  if (problem.has_lists) shape.capacity = problem.most_keys();
  return shape;
}

Usage usage_of(Operation operation, const GatherProblem& problem) {
  const double key_bytes = problem.pool().token_bytes();
  // The stand-in for the cache then has the same bytes.
  AttentionProblem dense = problem;
  dense.k.layout = {Type::kE4m3, 0, int64_t(key_bytes), 0, 0};
  dense.k_rope = {};
  Usage usage = usage_of(operation, dense);
  usage.shape = shape_of(problem);
  if (!problem.has_lists) return usage;
  // Lists count as full.
  const double keys = problem.most_keys(), listed_bytes = problem.tokens() * keys * (key_bytes + 4);
  usage.page_size = problem.pool().page_size;
  usage.is_causal = false;
  usage.traffic = [=, of_queries = usage.traffic](const std::vector<Usage::Vector>& vectors) {
    return Traffic{of_queries(vectors).bytes + listed_bytes, keys};
  };
  return usage;
}

std::string describe(const GatherProblem& problem) {
  const LatentPool& pool = problem.pool();
  return concat("mla:       batch ", problem.batch, ", up to ", problem.likely_queries,
                " queries and ", problem.most_keys(), problem.has_lists ? " listed" : "",
                " keys, heads ", problem.heads, ", head size ", pool.channels, "/",
                problem.value_dim(), ", q ", name_of(problem.q.layout.format), ", cache ",
                name_of(pool.format),
                problem.page_table ? concat(", pages of ", problem.page_size) : "", "\n");
}

}  // namespace fatattn
