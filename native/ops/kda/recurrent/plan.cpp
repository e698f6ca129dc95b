// The host side of the token-by-token kernel, which takes every problem.
#include "ops/kda/kernels.h"

namespace fatattn {

namespace {

Type state_type(const KdaProblem& problem) {
  return (problem.final_state ? problem.final_state : problem.initial_state).layout.format;
}

// The step kernel moves the state in aligned runs of four channels, and counts in 32 bits.
bool fits_step_kernel(const KdaProblem& p) {
  for (const Rows* states : {&p.initial_state, &p.final_state}) {
    if (!has_aligned_quads(*states) || (*states && states->layout.format != state_type(p)))
      return false;
  }
  const double blocks = double(p.sequences()) * p.heads * kMaxKdaDim / kStepRows;
  return p.value_dim() % 2 == 0 && blocks < 0x1p31 && fits_step(p) &&
         p.a_log.head_stride == int32_t(p.a_log.head_stride) &&
         StepRows::can_hold({&p.q, &p.k, &p.v, &p.g, &p.beta, &p.dt_bias, &p.out, &p.initial_state,
                             &p.final_state});
}

void plan_step(const KdaProblem& problem, const TunedTarget& target, KdaPlan& plan) {
  const bool is_wide = problem.dim() > 128;
  const int threads = is_wide ? 256 : 128;
  plan.config.value_blocks = ceil_div(problem.value_dim(), kStepRows);
  // Two thirds of the blocks that run at once.
  plan.emplace<int32_t>() = ceil_div(kStepThreads / threads * target.device.multiprocessors * 2 / 3,
                                     problem.heads * plan.config.value_blocks);
  plan.add_main({.group = Group::kda_simt,
                 .variant = kKdaSimtDims + kWideStep * is_wide +
                            kDraftsStep * (problem.likely_tokens > 1) +
                            kBf16Step * (state_type(problem) == Type::kBf16),
                 .grid = {problem.sequences() * problem.heads * plan.config.value_blocks},
                 .threads = threads,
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
  const KdaProblem& p = problem;
  const Rows a_log{
      const_cast<char*>(p.a_log.data), 0, 0, p.a_log.head_stride, {p.a_log.type, 0, 0, 0, 0}};
  const StepParams params{Divisor(plan.config.value_blocks),
                          Divisor(p.heads),
                          Divisor(p.group),
                          plan.get<int32_t>(),
                          p.dim(),
                          p.value_dim(),
                          int32_t(p.likely_tokens),
                          p,
                          p,
                          p.initial_state,
                          p.q,
                          p.k,
                          p.g,
                          p.v,
                          p.beta,
                          p.dt_bias,
                          a_log,
                          p.final_state,
                          p.out};
  stream.launch(plan.main(), &params);
}

std::string simt_name(int variant) {
  const int step = variant - kKdaSimtDims;
  if (step < 0) return concat("k", 64 << variant);
  return concat("step_k", step & kWideStep ? 256 : 128, step & kBf16Step ? "_bf16" : "",
                step & kDraftsStep ? "_drafts" : "");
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
