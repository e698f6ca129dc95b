#include "log/usage.h"

namespace fatattn {
namespace {

double bytes_of(const RowLayout& layout) {
  return layout.format == Type::kNone ? 0 : double(row_bytes(layout.format, layout.channels));
}

Usage fixed_usage(const CallShape& shape, double bytes) {
  Usage usage{};
  usage.shape = shape;
  usage.traffic = [bytes](const auto&) { return Traffic{bytes, 0}; };
  return usage;
}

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

Usage usage_of(Operation operation, const ConvertProblem& problem) {
  const auto& [first, second] = problem;
  const bool is_append = operation == Operation::kAppendKv,
             reads_format = operation == Operation::kDequantize;
  double bytes = 0;
  for (const Conversion* part : {&first, &second}) {
    bytes += double(part->rows) * (bytes_of(part->from.layout) + bytes_of(part->to.layout));
  }
  return fixed_usage({operation, (reads_format ? first.to : first.from).layout.format,
                      (reads_format ? first.from : first.to).layout.format, second.to.layout.format,
                      0, is_append ? first.extents[0] : 0, first.from.layout.channels,
                      second.from.layout.channels, is_append ? first.extents[1] : first.rows, 0, 0},
                     bytes);
}

Usage usage_of(Operation, const MergeProblem& problem) {
  const int64_t rows = problem.extents[0] * problem.extents[1] * problem.extents[2];
  double arrays = 1;
  for (int index = 0; index < problem.stack_count; ++index)
    arrays += double(problem.stacks[index].parts);
  return fixed_usage(
      {Operation::kMerge, problem.type, Type::kNone, Type::kNone, 0, 0, problem.channels, 0, rows,
       0, 0},
      arrays * double(rows) * (double(row_bytes(problem.type, problem.channels)) + sizeof(float)));
}

}  // namespace fatattn
