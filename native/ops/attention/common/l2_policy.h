// How L2 should treat the cache's rows, on Hopper.
#pragma once

#include "ops/attention/problem.h"

namespace fatattn {

// As sm_90 encodes them. Choosing in the kernel takes instructions at every copy, and
// createpolicy's evict_normal is slower than either.
constexpr uint64_t kEvictFirst = 0x12f0'0000'0000'0000, kNoPolicy = 0x1000'0000'0000'0000;

inline bool heads_share_lines(const AttentionProblem& problem) {
  return problem.kv_heads > 1 && (problem.k.head_stride | problem.v.head_stride) % 128 != 0;
}

// Blocks that read the same lines drift too far apart for evict-first.
inline uint64_t l2_policy(const AttentionProblem& problem, int row_blocks) {
  return row_blocks == 1 && !heads_share_lines(problem) ? kEvictFirst : kNoPolicy;
}

}  // namespace fatattn
