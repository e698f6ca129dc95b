// The host side of the token-by-token kernel, which takes every problem.
#include "ops/kda/kernels.h"

namespace fatattn {

namespace {

void plan_simt(const KdaProblem& problem, const TunedTarget& target, KdaPlan& plan) {
  const int size = problem.dim() <= 64 ? 0 : problem.dim() <= 128 ? 1 : 2;
  plan.config.value_blocks = ceil_div(problem.value_dim(), kda_simt_rows(64 << size));
  plan.add_main({.group = Group::kda_simt,
                 .variant = size + (is_step(problem, target) ? kKdaSimtDims : 0),
                 .grid = {problem.sequences() * problem.heads * plan.config.value_blocks},
                 .threads = kKdaSimtThreads,
                 .pdl = true});
}

void launch_simt(const KdaProblem& problem, const KdaPlan& plan, void*, gpu::Stream& stream) {
  const KdaParams params{problem, plan.config};
  stream.launch(plan.main(), &params);
}

std::string simt_name(int variant) {
  return concat(variant < kKdaSimtDims ? "k" : "step_k", 64 << variant % kKdaSimtDims);
}

}  // namespace

extern const KdaKernel kKdaSimt{
    .group = Group::kda_simt,
    .tier = Tier::kSimt,
    .features = kHasGateActivation | kHasGateBias | kHasLowerBound | kHasScalarGate |
                kHasBetaLogits | kHasNormalization | kHasInitialState | kHasFinalState |
                kHasStateIndices | kHasPackedTokens | kHasZeroPadding,
    .plan = plan_simt,
    .launch = launch_simt,
    .variant_name = simt_name,
};

}  // namespace fatattn
