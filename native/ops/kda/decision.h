// What a kda call runs on a GPU.
#pragma once

#include <optional>

#include "ops/kda/kernels.h"

namespace fatattn {

struct KdaDecision {
  std::optional<Selection<KdaKernel>> selection;  // none if there is nothing to compute
  uint64_t workspace_bytes = 0;
  const char* fallback = nullptr;

  // Throws if no kernel may run. Without `needs_plan`, only the tier, the fallback and the
  // workspace may be asked for.
  KdaDecision(const KdaProblem& problem, const TunedTarget& target, bool needs_plan = true);

  std::string name(const Build& build) const;
  Tier tier() const;
  std::string explain(const KdaProblem& problem, const TunedTarget& target) const;
  void launch(const KdaProblem& problem, void* workspace, gpu::Stream& stream) const;
};

}  // namespace fatattn
