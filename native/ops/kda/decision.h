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
  return concat("  state:   each head's rows in ", config.value_blocks, " block(s)\n  tokens:  ",
                config.segments.records
                    ? concat("cut into exact segments of ", config.segments.segment_tokens, "\n")
                    : "not cut\n");
}

using KdaDecision = SingleDecision<KdaKernel, true>;

}  // namespace fatattn
