// KdaProblem's activations, with no branch and no slow path.
#pragma once

#include "fatkernels/ptx/math.cuh"
#include "ops/kda/problem.h"

namespace fatattn::kernels {

// Within a few roundings even for the slowest decays, where the hardware's logarithm is not.
FK_DEVICE float quick_log_decay(const DeltaRule& rule, float gate, float rate) {
  using ptx::fast_exp, ptx::pick_if;
  const float e = fast_exp(-fabsf(gate));
  const float series = e * (1 - e * (1 / 2.f - e * (1 / 3.f - e * (1 / 4.f - e * (1 / 5.f)))));
  const float softplus = fmaxf(gate, 0) + pick_if(e < 1 / 16.f, series, quick_log(1 + e));
  const float bounded = quick_divide(rule.lower_bound, 1 + fast_exp(-rate * gate));
  const float activated = pick_if(rule.gate == Gate::kSigmoid, bounded, -rate * softplus);
  return pick_if(rule.gate == Gate::kAsGiven, gate, activated);
}

FK_DEVICE float quick_strength(const DeltaRule& rule, float beta) {
  return ptx::pick_if(rule.has_beta_logits, ptx::fast_reciprocal(1 + ptx::fast_exp(-beta)), beta);
}

}  // namespace fatattn::kernels
