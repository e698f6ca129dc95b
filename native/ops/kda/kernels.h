// What a kda kernel is given, and what it plans.
#pragma once

#include "ops/kda/features.h"
#include "ops/kda/params.h"
#include "tuning/tuned_target.h"

namespace fatattn {

struct KdaPlan : Plan {
  KdaConfig config{};
};

using KdaKernel = Kernel<KdaProblem, TunedTarget, KdaPlan>;

extern const KernelList<KdaKernel> kKdaList;
extern const CpuKernel<KdaProblem> kKdaCpu;

// With batch_invariant, one token must give the same bits beside a prompt as in a batch of steps.
inline bool is_step(const KdaProblem& problem, const TunedTarget& target) {
  return problem.likely_tokens <= 1 && !target.options.batch_invariant &&
         target.allows(Tier::kSimt);
}

}  // namespace fatattn
