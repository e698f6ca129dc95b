// The host side of the attention kernels: what each takes, and how it is launched.
#pragma once

#include "dispatch/select.h"

namespace fatattn {

inline bool has_f32_cache(const AttentionProblem& problem) {
  return problem.k.layout.format == Type::kF32 || problem.v.layout.format == Type::kF32;
}

// Enough for every kernel and tuning, and it never shrinks as the batch or the lengths grow.
uint64_t workspace_bound(const AttentionProblem& problem, const Target& target);

}  // namespace fatattn
