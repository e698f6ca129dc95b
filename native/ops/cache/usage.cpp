#include "ops/cache/usage.h"

namespace fatattn {

namespace {

Usage fixed_usage(const CallShape& shape, double bytes) {
  Usage usage{};
  usage.shape = shape;
  usage.traffic = [bytes](const auto&) { return Traffic{bytes, 0}; };
  return usage;
}

}  // namespace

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
