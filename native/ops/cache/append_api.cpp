#include "api/fields.h"
#include "api/index_checks.h"
#include "api/overlap.h"
#include "api/tierless.h"
#include "ops/cache/args.h"
#include "ops/cache/kernels.h"
#include "ops/cache/usage.h"

namespace fatattn {
namespace {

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
  expect_known_bits("present", args.present,
                    uint32_t{FATATTN_HAS_K_SCALE} | FATATTN_HAS_V_SCALE | FATATTN_HAS_EPS);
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

// A vector as a row, or a table as rows by [0, token].
Rows table_rows(const Tensor& table) {
  if (!table) return {};
  const RowLayout layout = table.expect_float().row_layout();
  return {table.data(), 0, table.rank() == 2 ? table.stride(0) : 0, 0, layout};
}

RotaryProblem with_no_rotation(const ConvertProblem& plain) {
  const auto rows = [](const StridedRows& strided) {
    return Rows{strided.data, strided.strides[2], strided.strides[1], strided.strides[0],
                strided.layout};
  };
  RotaryProblem problem{};
  for (const Conversion* each : {&plain.first, &plain.second}) {
    problem.parts[each == &plain.first ? 1 : 2] = {
        rows(each->from),
        rows(each->to),
        {},
        each->scale,
        int32_t(fk::min<int64_t>(each->extents[0], INT32_MAX)),
        0,
        true};
  }
  problem.slots = plain.first.slots;
  problem.tokens = plain.first.extents[1];
  problem.slot_count = plain.first.slot_count;
  problem.page_size = plain.first.page_size;
  return problem;
}

// None if the call only stores, and is for the general kernel.
std::optional<RotaryProblem> read_rotary(const fatattn_append_kv_args& args,
                                         const ConvertProblem& plain, Purpose purpose) {
  const Tensor q("q", args.q, purpose), positions("positions", args.positions, purpose);
  const Tensor cos("cos", args.cos, purpose), sin("sin", args.sin, purpose);
  const Tensor q_norm("q_norm", args.q_norm, purpose), k_norm("k_norm", args.k_norm, purpose);
  const bool interleaves = read_flag("interleaved", args.interleaved);
  const float epsilon = read_epsilon(args.present, args.eps);
  if (bool(cos) != bool(sin) || bool(cos) != bool(positions))
    bad_value("positions, cos and sin come all together or not at all");
  if (q_norm && !q) bad_value("q_norm needs q");
  if (q && !cos && !q_norm) bad_value("q is given, but neither cos nor q_norm to apply to it");
  RotaryProblem problem = with_no_rotation(plain);
  if (!cos && !q_norm && !k_norm) {
    const bool is_quicker = args.call.device_type != FATATTN_DEVICE_CPU && suits_vec8s(problem);
    return is_quicker ? std::optional(problem) : std::nullopt;
  }

  const Tensor k("k", args.k, purpose), v("v", args.v, purpose);
  const int64_t tokens = k.size(0), dim = k.size(2);
  if (q) {
    q.expect_float().expect_rank(3, "[T, H, D]").expect_writable();
    q.expect_shape({tokens, q.size(1), dim}, "[T, H, D], with the tokens and channels of k");
  }
  for (const Tensor* heads : {&q, &k}) {
    if (*heads && heads->size(1) > kMaxHeads)
      bad_value(heads->name(), " has ", heads->size(1), " heads; the limit is ", kMaxHeads);
  }
  check_head_size(k, dim, kMaxRotatedDim);
  check_head_size(v, v.size(2), kMaxRotatedDim);
  problem.epsilon = epsilon;
  problem.interleaves = interleaves;
  auto& [queries, keys, values] = problem.parts;
  if (q) {
    queries.from = queries.to = rows_of(q, q.row_layout());
    queries.scale.uniform = 1;
    queries.heads = int32_t(q.size(1));
  }
  if (q_norm) queries.norm = table_rows(q_norm.expect_shape({dim}, "[D]"));
  if (k_norm) keys.norm = table_rows(k_norm.expect_shape({dim}, "[D]"));
  if (!cos) return problem;

  if (cos.expect_rank(2, "[positions, R / 2]").size(1) > dim / 2)
    bad_value("cos has ", cos.size(1), " columns, but a head of ", dim, " has only ", dim / 2,
              " pairs");
  problem.cos = table_rows(cos);
  problem.sin = table_rows(sin.expect_shape(args.cos.shape, 2, "cos's shape"));
  problem.positions = positions.expect_shape({tokens}, "one per token").indices();
  problem.table_rows = cos.size(0);
  queries.pairs = keys.pairs = int32_t(cos.size(1));
  return problem;
}

void check_positions(const Call& call, const RotaryProblem& problem) {
  if (!checks_contents(call) || !problem.positions) return;
  Indices positions = problem.positions;
  HostCopies copies(call);
  copies.fetch(positions, problem.tokens);
  for (int64_t token = 0; token < problem.tokens; ++token) {
    if (positions.at(token) < problem.table_rows) continue;
    bad_value("positions[", token, "] is ", positions.at(token), ", but cos has ",
              problem.table_rows, " rows");
  }
}

// Whether both caches get the same bytes where they meet, as when v is the first channels of k.
bool writes_alike(const fatattn_append_kv_args& args, const ConvertProblem& problem) {
  const auto is_prefix = [](const fatattn_tensor& whole, fatattn_tensor part) {
    part.shape[part.rank - 1] = whole.shape[whole.rank - 1];
    return is_same_view(whole, part);
  };
  return !args.cos.type && !args.k_norm.type && is_prefix(args.k, args.v) &&
         is_prefix(args.k_cache, args.v_cache) &&
         problem.first.to.layout.format == problem.second.to.layout.format &&
         args.k_scale == args.v_scale && is_same_view(args.k_scales, args.v_scales);
}

// Tokens may come from the caches, as when a page is copied, but not from a slot that is written.
void check_overlaps(const fatattn_append_kv_args& args, const ConvertProblem& problem,
                    const std::vector<int64_t>& known_slots) {
  const Named k_cache{"k_cache", args.k_cache}, v_cache{"v_cache", args.v_cache};
  const Named q{"q", args.q}, k{"k", args.k}, v{"v", args.v};
  const std::initializer_list<Named> tables{
      {"slots", args.slots},         {"k_scale", args.k_scales}, {"v_scale", args.v_scales},
      {"positions", args.positions}, {"cos", args.cos},          {"sin", args.sin},
      {"q_norm", args.q_norm},       {"k_norm", args.k_norm}};
  expect_apart({q}, {k, v});
  expect_apart({q}, tables);
  if (!writes_alike(args, problem)) expect_apart(v_cache, k_cache);
  for (const Named& cache : {k_cache, v_cache}) {
    expect_apart({cache}, tables);
    expect_apart(cache, q);
    for (const Named& tokens : {k, v}) {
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

}  // namespace
}  // namespace fatattn

using namespace fatattn;

fatattn_status fatattn_append_kv_query(const fatattn_append_kv_args* given, fatattn_plan* plan) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const ConvertProblem problem = read_append(args, Purpose::kQuery);
    const auto rotary = read_rotary(args, problem, Purpose::kQuery);
    const Call call(args.call, Purpose::kQuery);
    if (rotary) return report_tierless(call, kRotaryCpu, *rotary, plan);
    report_tierless(call, kConvertCpu, problem, plan);
  });
}

fatattn_status fatattn_append_kv(const fatattn_append_kv_args* given) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const ConvertProblem problem = read_append(args, Purpose::kRun);
    const auto rotary = read_rotary(args, problem, Purpose::kRun);
    const Call call(args.call, Purpose::kRun);
    check_scale(call, "k_scale", problem.first.scale, args.k.shape[1]);
    check_scale(call, "v_scale", problem.second.scale, args.k.shape[1]);
    check_overlaps(args, problem,
                   checked_slots(call, "slots", problem.first.slots, args.slots.shape[0],
                                 problem.first.slot_count));
    if (!rotary) return run_tierless(call, Operation::kAppendKv, kConvertCpu, problem);
    check_positions(call, *rotary);
    run_tierless(call, Operation::kAppendKv, kRotaryCpu, *rotary);
  });
}
