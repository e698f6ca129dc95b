#include "ops/kda/usage.h"

#include "fatkernels/runtime/error.h"

namespace fatattn {

namespace {

Traffic traffic_of(const KdaProblem& problem) {
  double tokens = 0, sequences = 0;
  for (int64_t index = 0; index < problem.batch; ++index) {
    const auto sequence = problem.sequence(index);
    if (sequence.is_padding()) continue;
    tokens += double(sequence.tokens);
    ++sequences;
  }
  const double gate_bytes =
      problem.has_scalar_gate ? element_bytes(problem.g.layout.format) : bytes_of(problem.g.layout);
  const double token_bytes = 2 * bytes_of(problem.q.layout) / problem.group +
                             2 * bytes_of(problem.v.layout) + gate_bytes +
                             element_bytes(problem.beta.layout.format);
  const double state_bytes = problem.value_dim() * (bytes_of(problem.initial_state.layout) +
                                                    bytes_of(problem.final_state.layout));
  return {problem.heads * (tokens * token_bytes + sequences * state_bytes), 0};
}

}  // namespace

CallShape shape_of(const KdaProblem& problem) {
  const Type type = problem.q.layout.format;
  return {Operation::kKda,
          type,
          type,
          type,
          problem.heads,
          problem.heads / problem.group,
          problem.dim(),
          problem.value_dim(),
          fk::min(problem.batch,
                  ceil_div(problem.total_tokens, fk::max<int64_t>(problem.likely_tokens, 1))),
          problem.likely_tokens,
          0};
}

Usage usage_of(Operation, const KdaProblem& problem) {
  return {shape_of(problem),
          0,
          false,
          problem.has_scalar_gate          ? "scalar"
          : problem.gate == Gate::kSigmoid ? "bounded"
                                           : "softplus",
          {{problem.cu_seqlens, problem.batch + 1}, {problem.state_indices, problem.batch}},
          [known = problem](const std::vector<Usage::Vector>& vectors) mutable {
            known.cu_seqlens = vectors[0].indices;
            known.state_indices = vectors[1].indices;
            return traffic_of(known);
          }};
}

std::string describe(const KdaProblem& problem) {
  const char* gates[] = {"log-decays", "softplus", "bounded sigmoid"};
  return concat("kda:       ", problem.batch, " sequences of up to ", problem.likely_tokens,
                " tokens, heads ", problem.heads / problem.group, "/", problem.heads,
                ", head size ", problem.dim(), "/", problem.value_dim(), ", ",
                name_of(problem.q.layout.format), ", gates: ", gates[int(problem.gate)],
                problem.has_scalar_gate ? " per head\n" : " per channel\n");
}

}  // namespace fatattn
