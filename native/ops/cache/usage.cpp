#include "ops/cache/usage.h"

namespace fatattn {

static Usage latent_usage(Type dtype, Type format, int64_t channels, int64_t tokens, double bytes) {
  return fixed_usage(
      {Operation::kAppendLatent, dtype, format, Type::kNone, 0, 0, channels, 0, tokens, 0, 0},
      bytes);
}

Usage usage_of(Operation, const PackingProblem& problem) {
  const double token_bytes =
      bytes_of(problem.x.layout) + bytes_of(problem.rope.layout) + problem.pool.token_bytes();
  return latent_usage(problem.x.layout.format, problem.pool.format, problem.pool.channels,
                      problem.tokens, double(problem.tokens) * token_bytes);
}

Usage usage_of(Operation operation, const ConvertProblem& problem) {
  const auto& [first, second] = problem;
  const bool is_append = operation == Operation::kAppendKv,
             reads_format = operation == Operation::kDequantize;
  double bytes = 0;
  for (const Conversion* part : {&first, &second}) {
    bytes += double(part->rows) * (bytes_of(part->from.layout) + bytes_of(part->to.layout));
  }
  if (operation == Operation::kAppendLatent) {
    return latent_usage(first.from.layout.format, first.to.layout.format,
                        first.from.layout.channels + second.from.layout.channels, first.rows,
                        bytes);
  }
  return fixed_usage({operation, (reads_format ? first.to : first.from).layout.format,
                      (reads_format ? first.from : first.to).layout.format, second.to.layout.format,
                      0, is_append ? first.extents[0] : 0, first.from.layout.channels,
                      second.from.layout.channels, is_append ? first.extents[1] : first.rows, 0, 0},
                     bytes);
}

Usage usage_of(Operation operation, const RotaryProblem& problem) {
  const auto& [q, k, v] = problem.parts;
  double bytes = 0;
  for (const RotaryPart& part : problem.parts)
    bytes += part.heads * (bytes_of(part.from.layout) + bytes_of(part.to.layout));
  return fixed_usage({operation, k.from.layout.format, k.to.layout.format, v.to.layout.format, 0,
                      k.heads, k.channels(), v.channels(), problem.tokens, 0, 0},
                     double(problem.tokens) * bytes);
}

Usage usage_of(Operation, const MergeProblem& problem) {
  const int64_t rows = problem.extents[0] * problem.extents[1] * problem.extents[2];
  double arrays = 1;
  for (int index = 0; index < problem.stack_count; ++index)
    arrays += double(problem.stacks[index].parts);
  return rows_usage(
      Operation::kMerge, {problem.type, 0, problem.channels, 0, 0}, rows,
      arrays * double(rows) * (double(row_bytes(problem.type, problem.channels)) + sizeof(float)));
}

}  // namespace fatattn
