// The optional arguments of the cache operations. Each kernel lists those that it implements.
#pragma once

#include "fatkernels/runtime/kernel.h"
#include "ops/cache/merge.h"
#include "ops/cache/padding.h"
#include "ops/cache/problem.h"

namespace fatattn {

enum CacheFeature : Features {
  kHasSlots = 1 << 0,
  kHasDivisors = 1 << 1,
  kHasResultLse = 1 << 2,
};

template <class Use>
void features_of(const ConvertProblem& problem, Use use) {
  const auto& [first, second] = problem;
  use(kHasSlots, bool(first.slots), "it does not implement slots");
  use(kHasDivisors, first.slots && !(first.scale.is_one() && second.scale.is_one()),
      "it does not implement k_scale or v_scale");
}

template <class Use>
void features_of(const MergeProblem& problem, Use use) {
  use(kHasResultLse, problem.result.lse.data != nullptr, "it does not implement lse");
}

template <class Use>
void features_of(const PaddingProblem& problem, Use use) {
  use(kHasResultLse, problem.lse.data != nullptr, "it does not implement lse");
}

}  // namespace fatattn
