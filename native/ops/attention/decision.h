// What an attention or mla call runs on a GPU.
#pragma once

#include <optional>

#include "ops/attention/kernels.h"
#include "ops/cache/kernels.h"

namespace fatattn {

struct AttentionDecision {
  struct Part {
    Pass pass;
    Selection<AttentionKernel> selection;
  };

  // A packed batch may hold single tokens, short requests and long ones, and may take a pass for
  // each. The long ones may take two; see prefill/slabs.h.
  InlineVector<Part, 4> parts;
  std::optional<Selection<Kernel<PaddingProblem>>> padding;
  uint64_t workspace_bytes = 0;
  const char* fallback = nullptr;
  const TunedRow* row = nullptr;  // for the last pass

  // Throws if no kernel may run. The problem must outlive this. Without `needs_plans`, only the
  // tier, the fallback and the workspace may be asked for.
  AttentionDecision(const AttentionProblem& problem, const TunedTarget& target,
                    bool needs_plans = true);

  std::string name(const Build& build) const;
  Tier tier() const;
  std::string explain(const AttentionProblem& problem, const TunedTarget& target) const;
  void launch(const AttentionProblem& problem, void* workspace, gpu::Stream& stream) const;
};

}  // namespace fatattn
