// The gathering kernels of mla, and what they plan.
#pragma once

#include "ops/attention/features.h"
#include "ops/gather/usage.h"
#include "tuning/single_decision.h"

namespace fatattn {

using GatherKernel = Kernel<GatherProblem, TunedTarget>;

const KernelList<GatherKernel>& kernels_for(const GatherProblem&);
extern const CpuKernel<GatherProblem> kGatherCpu;

// Beside those of dense mla.
enum GatherFeature : Features {
  kHasLists = 1 << 16,
  kHasExtraList = 1 << 17,
  kHasKeysLse = 1 << 18,
  kHasMaxScores = 1 << 19,
};

template <class Use>
void features_of(const GatherProblem& problem, Use use) {
  features_of(static_cast<const AttentionProblem&>(problem), use);
  use(kHasLists, problem.has_lists, "it does not implement indices");
  use(kHasExtraList, problem.sources[1].top > 0, "it does not implement extra_indices");
  use(kHasKeysLse, problem.keys_lse.data != nullptr, "it does not implement keys_lse");
  use(kHasMaxScores, problem.has_max_scores, "it does not implement max_scores");
}

// They share the problem's own rules, and so its features.
constexpr Features kGatherFeatures =
    Features{kHasCausal | kHasSinks | kHasPackedQueries | kHasKeyLengths | kHasPages | kHasScales |
             kHasLse | kHasSplitRope} |
    kHasLists | kHasExtraList | kHasKeysLse | kHasMaxScores;

// It depends on neither the batch nor the kernel.
uint64_t workspace_bound(const GatherProblem& problem, const TunedTarget& target);
std::string plan_lines(const GatherProblem& problem, const Plan& plan);

using GatherDecision = SingleDecision<GatherKernel>;

}  // namespace fatattn
