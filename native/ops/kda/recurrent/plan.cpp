// The host side of the token-by-token kernel, which takes every problem.
#include "ops/kda/kernels.h"

namespace fatattn {

namespace {

constexpr int kStepWarps = 24;  // that fit a multiprocessor

Type state_type(const KdaProblem& problem) {
  return (problem.final_state ? problem.final_state : problem.initial_state).layout.format;
}

// The step kernel moves aligned runs of four channels, and counts in 32 bits.
bool fits_step_kernel(const KdaProblem& problem) {
  if (problem.value_dim() % kda_step_rows(128)) return false;
  for (const Rows* states : {&problem.initial_state, &problem.final_state}) {
    if (*states && states->layout.format != state_type(problem)) return false;
    if (!has_aligned_quads(*states) || states->token_stride != int32_t(states->token_stride))
      return false;
  }
  if (!has_aligned_quads(problem.q) || !has_aligned_quads(problem.k)) return false;
  if (!problem.has_scalar_gate &&
      !(has_aligned_quads(problem.g) && has_aligned_quads(problem.dt_bias)))
    return false;
  const double most_blocks =
      double(problem.sequences()) * problem.heads * kMaxKdaDim / kda_simt_rows(kMaxKdaDim);
  return most_blocks < 0x1p31 && problem.total_tokens < 1 << 30;
}

int token_warps(const KdaProblem& problem) {
  return int(fk::clamp<int64_t>(problem.likely_tokens, 1, kMostTokenWarps));
}

int knob(int i, int otherwise) { int v[3]; const char* f = getenv("FA_STEP"); if (!f || !*f) return otherwise; sscanf(f, "%d,%d,%d", v, v + 1, v + 2); return v[i]; }//KNOB

void plan_step(const KdaProblem& problem, const TunedTarget& target, KdaPlan& plan) {
  const bool is_wide = problem.dim() > 128;
  const int warps = knob(0, token_warps(problem) > 1 ? kMostStateWarps : kMostStateWarps / 2);
  plan.config.block_rows = warps * kda_step_rows(is_wide ? 256 : 128);
  plan.config.value_blocks = ceil_div(problem.value_dim(), plan.config.block_rows);
  plan.emplace<uint32_t>() = knob(1, 1) * kStepWarps / (token_warps(problem) + warps) * target.device.multiprocessors;
  plan.add_main({.group = Group::kda_simt,
                 .variant = kKdaSimtDims + kWideStep * is_wide +
                            kBf16Step * (state_type(problem) == Type::kBf16),
                 .grid = {problem.sequences() * problem.heads * plan.config.value_blocks},
                 .threads = (token_warps(problem) + warps) * kWarpSize,
                 .pdl = true});
}

void plan_simt(const KdaProblem& problem, const TunedTarget& target, KdaPlan& plan) {
  if (is_step(problem, target) && fits_step_kernel(problem))
    return plan_step(problem, target, plan);
  const int size = problem.dim() <= 64 ? 0 : problem.dim() <= 128 ? 1 : 2;
  plan.config.value_blocks = ceil_div(problem.value_dim(), kda_simt_rows(64 << size));
  plan.add_main({.group = Group::kda_simt,
                 .variant = size,
                 .grid = {problem.sequences() * problem.heads * plan.config.value_blocks},
                 .threads = kKdaSimtThreads,
                 .pdl = true});
}

void launch_simt(const KdaProblem& problem, const KdaPlan& plan, void*, gpu::Stream& stream) {
  if (plan.main().variant < kKdaSimtDims) {
    const KdaParams params{problem, plan.config};
    return stream.launch(plan.main(), &params);
  }
  const StepParams params{problem,
                          Divisor(plan.config.value_blocks),
                          Divisor(problem.heads),
                          Divisor(problem.group),
                          plan.get<uint32_t>(),
                          token_warps(problem),
                          plan.config.block_rows};
  stream.launch(plan.main(), &params);
}

std::string simt_name(int variant) {
  const int step = variant - kKdaSimtDims;
  if (step < 0) return concat("k", 64 << variant);
  return concat("step_k", step & kWideStep ? 256 : 128, step & kBf16Step ? "_bf16" : "");
}

}  // namespace

extern const KdaKernel kKdaSimt{
    .group = Group::kda_simt,
    .tier = Tier::kSimt,
    .features = kHasGateActivation | kHasGateBias | kHasLowerBound | kHasScalarGate |
                kHasBetaLogits | kHasNormalization | kHasInitialState | kHasFinalState |
                kHasStateIndices | kHasPackedTokens | kHasZeroPadding | kHasDrafts,
    .plan = plan_simt,
    .launch = launch_simt,
    .variant_name = simt_name,
};

}  // namespace fatattn
