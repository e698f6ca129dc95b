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
  const double state_bytes =
      sequences * bytes_of(problem.initial_state.layout) +
      (problem.drafts ? tokens : sequences) * bytes_of(problem.final_state.layout);
  return {problem.heads * (tokens * token_bytes + problem.value_dim() * state_bytes), 0};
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

Usage usage_of(Operation operation, const ConvProblem& problem) {
  const double state_bytes =
      double(problem.batch) * (2 * problem.taps - 2) * bytes_of(problem.state.layout);
  return rows_usage(operation, problem.x.layout, problem.total_tokens,
                    2 * double(problem.total_tokens) * bytes_of(problem.x.layout) + state_bytes +
                        problem.taps * bytes_of(problem.weight.layout));
}

Usage usage_of(Operation operation, const NormProblem& problem) {
  return rows_usage(
      operation, problem.x.layout, problem.rows(),
      double(problem.rows()) * (2 * bytes_of(problem.x.layout) + bytes_of(problem.gate.layout)));
}

std::string describe(const KdaProblem& problem) {
  const char* gates[] = {"log-decays", "softplus", "bounded sigmoid"};
  return concat("kda:       ", problem.batch, " sequences of up to ", problem.likely_tokens,
                " tokens, heads ", problem.heads / problem.group, "/", problem.heads,
                ", head size ", problem.dim(), "/", problem.value_dim(), ", ",
                name_of(problem.q.layout.format), ", gates: ", gates[int(problem.gate)],
                problem.has_scalar_gate ? " per head" : " per channel",
                problem.drafts ? ", a state for each token\n" : "\n");
}

}  // namespace fatattn
