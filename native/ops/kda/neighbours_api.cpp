// short_conv and gated_norm.
#include "api/fields.h"
#include "api/overlap.h"
#include "api/tierless.h"
#include "ops/kda/args.h"
#include "ops/kda/kernels.h"
#include "ops/kda/usage.h"

namespace fatattn {
namespace {

constexpr int64_t kMaxChannels = 1 << 24;

void check_channels(const Tensor& x) {
  if (x.size(-1) < 1 || x.size(-1) > kMaxChannels)
    bad_value("x has ", x.size(-1), " channels; it must have from 1 to ", kMaxChannels);
}

Activation read_activation(int32_t given) {
  if (given < 0 || given > FATATTN_ACTIVATION_NONE)
    bad_value("activation is ", given, "; it must be zero or one of FATATTN_ACTIVATION_*");
  return given ? Activation(given) : Activation::kSilu;
}

// An array with channels on one axis, as rows along the given others. kNoAxis stands for none.
constexpr int kNoAxis = -FATATTN_MAX_RANK - 1;
Rows rows_along(const Tensor& array, int channel, int outer, int token, int head = kNoAxis) {
  if (!array) return {};
  const auto stride = [&](int axis) { return axis < -array.rank() ? 0 : array.stride(axis); };
  RowLayout layout = array.expect_float().row_layout();
  if (channel != -1) layout = {array.type(), 0, array.size(channel), array.stride(channel), 0};
  return {array.data(), stride(outer), stride(token), stride(head), layout};
}

const Tensor& expect_result_like(const Tensor& out, const fatattn_tensor& x, Purpose purpose) {
  if (purpose == Purpose::kRun) out.required();
  if (out) {
    out.expect_type(Type(x.type), ", like x").expect_shape(x.shape, x.rank, "x's shape");
    out.expect_writable();
  }
  return out;
}

void read_conv_state(const fatattn_short_conv_args& args, Purpose purpose, ConvProblem& problem) {
  const Tensor state("state", args.state, purpose), flags("has_state", args.has_state, purpose);
  const Tensor indices("state_indices", args.state_indices, purpose);
  const Tensor accepted("accepted", args.accepted, purpose);
  for (const Tensor* list : {&indices, &flags, &accepted}) {
    if (!*list) continue;
    if (!state) bad_value(list->name(), " needs state");
    list->expect_shape({problem.batch}, "one per sequence");
  }
  if (!state) return;
  state.expect_rank(3, "[slots, C, W - 1]").expect_writable();
  if (indices) problem.slots = state.size(0);
  const int64_t history = problem.taps - 1;
  if (accepted) {
    problem.drafts = int32_t(fk::clamp<int64_t>(state.size(2) - history + 1, 1, kMaxDrafts));
    if (!problem.cu_seqlens)
      problem.drafts = fk::max(problem.drafts, checked_drafts(problem.max_tokens));
  }
  state.expect_shape({problem.slots, problem.channels(), history + fk::max(problem.drafts, 1) - 1},
                     accepted  ? "[slots, C, W + T - 2], for steps of up to T tokens"
                     : indices ? "[slots, C, W - 1]"
                               : "[N, C, W - 1], for N sequences");
  problem.state = rows_along(state, -2, -3, -1);
  problem.state_indices = indices.indices();
  problem.accepted = accepted.indices();
  if (!flags) return;
  problem.has_flags = true;
  problem.has_state = flags.expect_type(Type::kBool).data();
  problem.has_state_stride = flags.stride(0);
}

ConvProblem read_conv(const fatattn_short_conv_args& args, Purpose purpose) {
  expect_known_bits("present", args.present, FATATTN_ZERO_PADDING);
  const Tensor x("x", args.x, purpose), weight("weight", args.weight, purpose);
  const Tensor bias("bias", args.bias, purpose), out("out", args.out, purpose);
  check_channels(x.required().expect_rank(3, "[B, T, C]"));
  weight.required().expect_rank(2, "[C, W]").expect_shape({x.size(2), weight.size(1)}, "[C, W]");
  if (weight.size(1) < 2 || weight.size(1) > kMostTaps)
    bad_value("weight has ", weight.size(1), " taps; it must have from 2 to ", kMostTaps);
  if (bias) bias.expect_shape({x.size(2)}, "[C]");

  ConvProblem problem{};
  static_cast<Sequences&>(problem) =
      read_sequences(x, {"cu_seqlens", args.cu_seqlens, purpose}, args.present);
  problem.x = rows_along(x, -1, -3, -2);
  problem.out = rows_along(expect_result_like(out, args.x, purpose), -1, -3, -2);
  problem.weight = rows_along(weight, -2, kNoAxis, -1);
  problem.bias = rows_along(bias, -1, kNoAxis, kNoAxis);
  problem.taps = int32_t(weight.size(1));
  problem.activation = read_activation(args.activation);
  read_conv_state(args, purpose, problem);
  return problem;
}

NormProblem read_norm(const fatattn_gated_norm_args& args, Purpose purpose) {
  expect_known_bits("present", args.present, FATATTN_HAS_EPS);
  expect_known_bits("reserved", args.reserved, 0);
  const Tensor x("x", args.x, purpose), gate("gate", args.gate, purpose);
  const Tensor weight("weight", args.weight, purpose), out("out", args.out, purpose);
  if (x.required().rank() < 1 || x.rank() > 4)
    bad_value("x has shape ", x.shape_text(), "; it must be [..., D], with up to four axes");
  check_channels(x);
  gate.required().expect_shape(args.x.shape, x.rank(), "x's shape");
  weight.required().expect_shape({x.size(-1)}, "[D]");
  const auto rows = [](const Tensor& array) { return rows_along(array, -1, -4, -3, -2); };
  const auto size = [&](int axis) { return axis < -x.rank() ? 1 : x.size(axis); };
  return {.x = rows(x),
          .gate = rows(gate),
          .out = rows(expect_result_like(out, args.x, purpose)),
          .weight = rows(weight),
          .outers = size(-4),
          .tokens = size(-3),
          .heads = size(-2),
          .epsilon = read_epsilon(args.present, args.eps),
          .activation = read_activation(args.activation)};
}

}  // namespace
}  // namespace fatattn

using namespace fatattn;

fatattn_status fatattn_short_conv_query(const fatattn_short_conv_args* given, fatattn_plan* plan) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const ConvProblem problem = read_conv(args, Purpose::kQuery);
    report_tierless({args.call, Purpose::kQuery}, kConvCpu, problem, plan);
  });
}

fatattn_status fatattn_short_conv(const fatattn_short_conv_args* given) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const ConvProblem problem = read_conv(args, Purpose::kRun);
    const Call call(args.call, Purpose::kRun);
    check_sequences(call, problem, 1);
    expect_apart({{"out", args.out}, {"state", args.state}}, {{"x", args.x},
                                                              {"weight", args.weight},
                                                              {"bias", args.bias},
                                                              {"state_indices", args.state_indices},
                                                              {"has_state", args.has_state},
                                                              {"accepted", args.accepted},
                                                              {"cu_seqlens", args.cu_seqlens}});
    run_tierless(call, Operation::kShortConv, kConvCpu, problem);
  });
}

fatattn_status fatattn_gated_norm_query(const fatattn_gated_norm_args* given, fatattn_plan* plan) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const NormProblem problem = read_norm(args, Purpose::kQuery);
    report_tierless({args.call, Purpose::kQuery}, kNormCpu, problem, plan);
  });
}

fatattn_status fatattn_gated_norm(const fatattn_gated_norm_args* given) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const NormProblem problem = read_norm(args, Purpose::kRun);
    const Named out{"out", args.out};
    expect_apart({out}, {{"gate", args.gate}, {"weight", args.weight}});
    if (!is_same_view(args.out, args.x))
      expect_apart(out, {"x, unless it is that very view", args.x});
    run_tierless({args.call, Purpose::kRun}, Operation::kGatedNorm, kNormCpu, problem);
  });
}
