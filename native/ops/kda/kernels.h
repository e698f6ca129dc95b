// Chooses the kernels of the gated delta rule, as a pure function like select_attention.
#pragma once

#include "fatkernels/runtime/target.h"
#include "ops/kda/params.h"

namespace fatattn {

struct KdaDecision {
  struct Step {
    Launch launch;
    KdaConfig config;
  };

  Step steps[3];  // the last writes the results; those before it prepare segments
  int step_count;
  Tier tier;
  uint64_t workspace_bytes;
  const char* refusal;   // of the chunked kernel; null if it runs
  const char* fallback;  // the same, where it would have been expected to
  const TunedRow* row;   // may be null
};

// Throws if no kernel may run.
KdaDecision select_kda(const KdaProblem& problem, const Target& target);

std::string kernel_name(const KdaDecision& decision);

}  // namespace fatattn
