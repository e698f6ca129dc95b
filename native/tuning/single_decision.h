// What a call runs on a GPU, if that is one choice from a list. The operation defines, for its
// problem: kernels_for, workspace_bound and plan_lines.
#pragma once

#include <optional>

#include "tuning/tuned_target.h"

namespace fatattn {

template <class K, bool kHasTunedRows = false>
struct SingleDecision {
  using Problem = typename K::Problem;

  std::optional<Selection<K>> selection;  // none if there is nothing to compute
  uint64_t workspace_bytes = 0;
  const char* fallback = nullptr;

  // Throws if no kernel may run. Without `needs_plan`, only the tier, the fallback and the
  // workspace may be asked for.
  SingleDecision(const Problem& problem, const TunedTarget& target, bool needs_plan = true) {
    if (problem.is_empty()) return;
    workspace_bytes = workspace_bound(problem, target);
    const KernelList<K>& list = kernels_for(problem);
    selection = needs_plan ? select(list, problem, target) : choose(list, problem, target);
    fallback = selection->fallback;
  }

  std::string name(const Build& build) const { return selection ? selection->name(build) : "none"; }
  Tier tier() const { return selection ? selection->kernel->tier : Tier::kSimt; }

  std::string explain(const Problem& problem, const TunedTarget& target) const {
    if (!selection) return target.explain(nullptr, "", fallback, workspace_bytes);
    std::string text = kernel_line(*selection, target);
    for (const Launch& launch : selection->plan.launches()) text += launch_line(launch);
    text += plan_lines(problem, selection->plan);
    text += refusal_lines(kernels_for(problem), problem, target);
    const TunedRow* row =
        kHasTunedRows && tier() != Tier::kSimt ? target.tuned_row(problem) : nullptr;
    return target.explain(row, text, fallback, workspace_bytes);
  }

  void launch(const Problem& problem, void* workspace, gpu::Stream& stream) const {
    if (selection) selection->launch(problem, workspace, stream);
  }
};

}  // namespace fatattn
