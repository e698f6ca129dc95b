// quantize and dequantize.
#include "api/overlap.h"
#include "api/tierless.h"
#include "common/latent_pool.h"
#include "ops/cache/args.h"
#include "ops/cache/kernels.h"
#include "ops/cache/usage.h"

namespace fatattn {
namespace {

ConvertProblem read_quantize(const fatattn_quantize_args& args, Operation operation,
                             Purpose purpose) {
  expect_known_bits("reserved", args.reserved, 0);
  const bool is_quantize = operation == Operation::kQuantize;
  const Tensor values(is_quantize ? "x" : "out", args.values, purpose);
  const Tensor stored(is_quantize ? "out" : "blocks", args.stored, purpose);
  const Tensor& from = (is_quantize ? values : stored).required();
  const Tensor& to = is_quantize ? stored : values;
  if (purpose == Purpose::kRun) to.required();

  const RowLayout value_layout = values ? values.expect_float().row_layout() : RowLayout{};
  const RowLayout stored_layout = stored ? stored.row_layout(args.format, "format") : RowLayout{};
  if (!stored) {
    const Type format = Type(args.format);
    if (!is_format(format)) bad_value("format is ", args.format, ", which is not a cache format");
    if (is_block(format) && values.size(-1) % kBlockChannels) {
      expect_channels(stored, {format, 0, 0, 0, 0}, values.size(-1), values.name());
    }
  }
  if (!to) return {};

  int64_t shape[FATATTN_MAX_RANK];
  for (int axis = 0; axis < from.rank(); ++axis) shape[axis] = from.size(axis);
  shape[from.rank() - 1] = to.size(-1);
  to.expect_shape(shape, from.rank(), "the input's shape, but for the last axis").expect_writable();
  expect_channels(stored, stored_layout, values.size(-1), values.name());

  ConvertProblem problem{conversion_from(from, is_quantize ? value_layout : stored_layout), {}};
  problem.first.to = strided_rows(to, is_quantize ? stored_layout : value_layout);
  return problem;
}

fatattn_status query_conversion(const fatattn_quantize_args* given, Operation operation,
                                fatattn_plan* plan) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const ConvertProblem problem = read_quantize(args, operation, Purpose::kQuery);
    report_tierless({args.call, Purpose::kQuery}, kConvertCpu, problem, plan);
  });
}

fatattn_status run_conversion(const fatattn_quantize_args* given, Operation operation) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const ConvertProblem problem = read_quantize(args, operation, Purpose::kRun);
    const bool is_quantize = operation == Operation::kQuantize;
    const Named from{is_quantize ? "x" : "blocks", is_quantize ? args.values : args.stored};
    const Named to{"out", is_quantize ? args.stored : args.values};
    expect_apart({to}, {});
    if (!is_same_view(to.array, from.array)) expect_apart(to, from);
    run_tierless({args.call, Purpose::kRun}, operation, kConvertCpu, problem);
  });
}

}  // namespace
}  // namespace fatattn

using namespace fatattn;

fatattn_status fatattn_quantize_query(const fatattn_quantize_args* args, fatattn_plan* plan) {
  return query_conversion(args, Operation::kQuantize, plan);
}

fatattn_status fatattn_quantize(const fatattn_quantize_args* args) {
  return run_conversion(args, Operation::kQuantize);
}

fatattn_status fatattn_dequantize_query(const fatattn_quantize_args* args, fatattn_plan* plan) {
  return query_conversion(args, Operation::kDequantize, plan);
}

fatattn_status fatattn_dequantize(const fatattn_quantize_args* args) {
  return run_conversion(args, Operation::kDequantize);
}

int64_t fatattn_row_bytes(fatattn_type format, int64_t channels) {
  const Type type = Type(format);
  if (is_packed(type))
    return channels == packed_format(type).channels ? packed_format(type).bytes() : -1;
  const bool fits = is_format(type) && channels >= 0 && channels <= INT64_MAX / 4 &&
                    !(is_block(type) && channels % kBlockChannels);
  return fits ? row_bytes(type, channels) : -1;
}
