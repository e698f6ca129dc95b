// What a kda call runs on a GPU.
#pragma once

#include "ops/kda/kernels.h"
#include "ops/kda/usage.h"
#include "ops/kda/workspace.h"
#include "tuning/single_decision.h"

namespace fatattn {

inline const KernelList<KdaKernel>& kernels_for(const KdaProblem&) { return kKdaList; }

inline std::string plan_lines(const KdaProblem&, const KdaPlan& plan) {
  const KdaConfig& config = plan.config;
  std::string tokens = config.segments.records
                           ? concat("cut into exact segments of ", config.segments.segment_tokens)
                           : "not cut";
  if (config.tails.count) {
    tokens += concat("; or into segments of ", config.tails.segments.segment_tokens,
                     ", if every head forgets within ", config.tails.longest);
  }
  return concat("  state:   each head's rows in ", config.value_blocks,
                " block(s)\n  tokens:  ", tokens, "\n");
}

using KdaDecision = SingleDecision<KdaKernel, true>;

}  // namespace fatattn
