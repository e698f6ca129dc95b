// The optional arguments of attention and mla. Each kernel lists those that it implements.
#pragma once

#include "fatkernels/runtime/kernel.h"
#include "ops/attention/problem.h"

namespace fatattn {

inline constexpr char kSplitRopeRefusal[] = "it needs the rope channels joined to the others";

inline bool hides_by_window(const AttentionProblem& problem) {
  return problem.window_left < problem.max_keys - 1 ||
         (problem.window_right > 0 && problem.window_right < problem.max_queries - 1);
}

enum AttentionFeature : Features {
  kHasCausal = 1 << 0,
  kHasWindow = 1 << 1,
  kHasSoftcap = 1 << 2,
  kHasSinks = 1 << 3,
  kHasAlibi = 1 << 4,
  kHasMask = 1 << 5,
  kHasPackedQueries = 1 << 6,
  kHasPackedKeys = 1 << 7,
  kHasKeyLengths = 1 << 8,
  kHasPages = 1 << 9,
  kHasScales = 1 << 10,
  kHasLse = 1 << 11,
  kHasSplitRope = 1 << 12,
};

template <class Use>
void features_of(const AttentionProblem& problem, Use use) {
  use(kHasCausal, problem.window_right == 0, "it does not implement causal");
  use(kHasWindow, hides_by_window(problem), "it does not implement window");
  use(kHasSoftcap, problem.softcap != 0, "it does not implement softcap");
  use(kHasSinks, problem.sinks.is_array(), "it does not implement sinks");
  use(kHasAlibi, problem.slopes.is_array(), "it does not implement alibi_slopes");
  use(kHasMask, bool(problem.mask), "it does not implement mask");
  use(kHasPackedQueries, bool(problem.cu_seqlens_q), "it does not implement cu_seqlens_q");
  use(kHasPackedKeys, bool(problem.cu_seqlens_k), "it does not implement cu_seqlens_k");
  use(kHasKeyLengths, bool(problem.kv_lens), "it does not implement kv_lens");
  use(kHasPages, bool(problem.page_table), "it does not implement page_table");
  use(kHasScales, !problem.k_scale.is_one() || !problem.v_scale.is_one(),
      "it does not implement k_scale or v_scale");
  use(kHasLse, problem.lse.data != nullptr, "it does not implement lse");
  use(kHasSplitRope, bool(problem.q_rope), kSplitRopeRefusal);
}

}  // namespace fatattn
