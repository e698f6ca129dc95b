// The optional arguments of kda. Each kernel lists those that it implements.
#pragma once

#include "fatkernels/runtime/kernel.h"
#include "ops/kda/problem.h"

namespace fatattn {

enum KdaFeature : Features {
  kHasGateActivation = 1 << 0,
  kHasGateBias = 1 << 1,
  kHasLowerBound = 1 << 2,
  kHasScalarGate = 1 << 3,
  kHasBetaLogits = 1 << 4,
  kHasNormalization = 1 << 5,
  kHasInitialState = 1 << 6,
  kHasFinalState = 1 << 7,
  kHasStateIndices = 1 << 8,
  kHasPackedTokens = 1 << 9,
  kHasZeroPadding = 1 << 10,
  kHasDrafts = 1 << 11,
};

template <class Use>
void features_of(const KdaProblem& problem, Use use) {
  use(kHasGateActivation, problem.gate != Gate::kAsGiven, "it does not implement a_log");
  use(kHasGateBias, bool(problem.dt_bias), "it does not implement dt_bias");
  use(kHasLowerBound, problem.gate == Gate::kSigmoid, "it does not implement lower_bound");
  use(kHasScalarGate, problem.has_scalar_gate, "it does not implement a gate for each head");
  use(kHasBetaLogits, problem.has_beta_logits, "it does not implement beta_logits");
  use(kHasNormalization, problem.normalizes, "it does not implement normalize_qk");
  use(kHasInitialState, bool(problem.initial_state), "it does not implement initial_state");
  use(kHasFinalState, bool(problem.final_state), "it does not implement final_state");
  use(kHasStateIndices, bool(problem.state_indices), "it does not implement state_indices");
  use(kHasPackedTokens, bool(problem.cu_seqlens), "it does not implement cu_seqlens");
  use(kHasZeroPadding, problem.zeroes_padding, "it does not implement zero padding");
  use(kHasDrafts, problem.drafts > 0, "it does not keep a state for each token");
}

}  // namespace fatattn
