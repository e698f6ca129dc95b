// append_kv, quantize and dequantize.
#include "api/fields.h"
#include "api/index_checks.h"
#include "api/overlap.h"
#include "ops/cache/call.h"

namespace fatattn {
namespace {

StridedRows strided_rows(const Tensor& tensor, const RowLayout& layout) {
  StridedRows rows{tensor.data(), {}, layout};
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis)
    rows.strides[axis] = tensor.stride(-2 - axis);
  return rows;
}

// A conversion of every row of `from`, with the target still to be filled in.
Conversion conversion_from(const Tensor& from, const RowLayout& layout) {
  Conversion conversion{};
  conversion.from = strided_rows(from, layout);
  conversion.rows = 1;
  for (int axis = 0; axis < kMaxRowAxes; ++axis) {
    conversion.extents[axis] = axis + 1 < from.rank() ? from.size(-2 - axis) : 1;
    conversion.rows *= conversion.extents[axis];
  }
  return conversion;
}

Conversion read_append(const Tensor& tokens, const Tensor& cache, const Tensor& slots,
                       fatattn_type format, const char* format_name) {
  tokens.required().expect_float().expect_rank(3, "[T, Hkv, D]");
  cache.required().expect_rank(4, "[pages, page_size, Hkv, D]").expect_writable();
  slots.required().expect_shape({tokens.size(0)}, "one slot per token");
  if (cache.size(2) != tokens.size(1)) {
    bad_value(cache.name(), " has ", cache.size(2), " heads, but ", tokens.name(), " has ",
              tokens.size(1));
  }
  Conversion conversion = conversion_from(tokens, tokens.row_layout());
  conversion.to = strided_rows(cache, cache.row_layout(format, format_name));
  expect_channels(cache, conversion.to.layout, tokens.size(2), tokens.name());
  conversion.slots = slots.indices();
  conversion.page_size = cache.size(1);
  conversion.slot_count = cache.size(0) * cache.size(1);
  return conversion;
}

ConvertProblem read_append(const fatattn_append_kv_args& args, Purpose purpose) {
  expect_known_bits("present", args.present, FATATTN_HAS_K_SCALE | FATATTN_HAS_V_SCALE);
  expect_known_bits("reserved", args.reserved, 0);
  const Tensor slots("slots", args.slots, purpose);
  const Tensor k_cache("k_cache", args.k_cache, purpose), v_cache("v_cache", args.v_cache, purpose);
  ConvertProblem problem{
      read_append({"k", args.k, purpose}, k_cache, slots, args.k_format, "k_format"),
      read_append({"v", args.v, purpose}, v_cache, slots, args.v_format, "v_format")};
  v_cache.expect_shape({k_cache.size(0), k_cache.size(1), k_cache.size(2), v_cache.size(3)},
                       "k_cache's shape, but for the last axis");
  problem.first.scale = read_scale("k_scale", args.present & FATATTN_HAS_K_SCALE, args.k_scale,
                                   {"k_scale", args.k_scales, purpose}, k_cache.size(2));
  problem.second.scale = read_scale("v_scale", args.present & FATATTN_HAS_V_SCALE, args.v_scale,
                                    {"v_scale", args.v_scales, purpose}, k_cache.size(2));
  return problem;
}

// Whether both caches get the same bytes where they meet, as when v is the first channels of k.
bool writes_alike(const fatattn_append_kv_args& args, const ConvertProblem& problem) {
  const auto is_prefix = [](const fatattn_tensor& whole, fatattn_tensor part) {
    part.shape[part.rank - 1] = whole.shape[whole.rank - 1];
    return is_same_view(whole, part);
  };
  return is_prefix(args.k, args.v) && is_prefix(args.k_cache, args.v_cache) &&
         problem.first.to.layout.format == problem.second.to.layout.format &&
         args.k_scale == args.v_scale && is_same_view(args.k_scales, args.v_scales);
}

// Tokens may come from the caches, as when a page is copied, but not from a slot that is written.
void check_overlaps(const fatattn_append_kv_args& args, const ConvertProblem& problem,
                    const std::vector<int64_t>& known_slots) {
  const Named k_cache{"k_cache", args.k_cache}, v_cache{"v_cache", args.v_cache};
  if (!writes_alike(args, problem)) expect_apart(v_cache, k_cache);
  for (const Named& cache : {k_cache, v_cache}) {
    expect_apart({cache},
                 {{"slots", args.slots}, {"k_scale", args.k_scales}, {"v_scale", args.v_scales}});
    for (const Named& tokens : {Named{"k", args.k}, Named{"v", args.v}}) {
      if (known_slots.empty() || !share_bytes(cache.array, tokens.array)) continue;
      fatattn_tensor written = cache.array;
      written.shape[0] = written.shape[1] = 1;
      for (const int64_t slot : known_slots) {
        const int64_t size = cache.array.shape[1];
        written.data = static_cast<char*>(cache.array.data) + slot / size * written.strides[0] +
                       slot % size * written.strides[1];
        if (!share_bytes(written, tokens.array)) continue;
        bad_value("slot ", slot, " of ", cache.name, " must not share memory with ", tokens.name);
      }
    }
  }
}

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
    report_cache_plan({args.call, Purpose::kQuery}, kConvertCpu, problem, plan);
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
    run_cache_kernel({args.call, Purpose::kRun}, operation, kConvertCpu, problem);
  });
}

}  // namespace
}  // namespace fatattn

using namespace fatattn;

fatattn_status fatattn_append_kv_query(const fatattn_append_kv_args* given, fatattn_plan* plan) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const ConvertProblem problem = read_append(args, Purpose::kQuery);
    report_cache_plan({args.call, Purpose::kQuery}, kConvertCpu, problem, plan);
  });
}

fatattn_status fatattn_append_kv(const fatattn_append_kv_args* given) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const ConvertProblem problem = read_append(args, Purpose::kRun);
    const Call call(args.call, Purpose::kRun);
    check_scales(call, problem.first.scale, problem.second.scale, args.k.shape[1]);
    check_overlaps(args, problem,
                   checked_slots(call, "slots", problem.first.slots, args.slots.shape[0],
                                 problem.first.slot_count));
    run_cache_kernel(call, Operation::kAppendKv, kConvertCpu, problem);
  });
}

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
  const bool fits = is_format(type) && channels >= 0 && channels <= INT64_MAX / 4 &&
                    !(is_block(type) && channels % kBlockChannels);
  return fits ? row_bytes(type, channels) : -1;
}
