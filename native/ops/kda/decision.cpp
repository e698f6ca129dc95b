#include "ops/kda/decision.h"

#include "ops/kda/usage.h"
#include "ops/kda/workspace.h"

namespace fatattn {

KdaDecision::KdaDecision(const KdaProblem& problem, const TunedTarget& target, bool needs_plan) {
  if (problem.is_empty()) return;
  workspace_bytes = workspace_bound(problem, target);
  selection = needs_plan ? select(kKdaList, problem, target) : choose(kKdaList, problem, target);
  fallback = selection->fallback;
}

std::string KdaDecision::name(const Build& build) const {
  return selection ? selection->name(build) : "none";
}

Tier KdaDecision::tier() const { return selection ? selection->kernel->tier : Tier::kSimt; }

std::string KdaDecision::explain(const KdaProblem& problem, const TunedTarget& target) const {
  if (!selection) return target.explain(nullptr, "", fallback, workspace_bytes);
  std::string text = kernel_line(*selection, target);
  for (const Launch& launch : selection->plan.launches()) text += launch_line(launch);
  const KdaConfig& config = selection->plan.config;
  text += concat("  state:   each head's rows in ", config.value_blocks, " block(s)\n  tokens:  ",
                 config.segments.records
                     ? concat("cut into exact segments of ", config.segments.segment_tokens, "\n")
                     : "not cut\n",
                 refusal_lines(kKdaList, problem, target));
  const TunedRow* row = tier() == Tier::kSimt ? nullptr : target.tuned_row(problem);
  return target.explain(row, text, fallback, workspace_bytes);
}

void KdaDecision::launch(const KdaProblem& problem, void* workspace, gpu::Stream& stream) const {
  if (selection) selection->launch(problem, workspace, stream);
}

}  // namespace fatattn
