// What all of the MLA kernels ask of a problem.
#pragma once

#include "ops/attention/common/constraints.h"

namespace fatattn {

// Where the rope channels are, in a problem that they take.
inline Rows rope_of(Rows joined, const Rows& rope) {
  if (rope) return rope;
  // As a number, because a query may give null.
  joined.data = reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(joined.data) + 2 * kLatentDim);
  joined.layout.channels = kRopeDim;
  return joined;
}

inline const char* latent_refusal(const AttentionProblem& problem) {
  if (const char* refusal = latent_shape_refusal(problem)) return refusal;
  for (const Rows* rows : {&problem.q, &problem.k, &problem.q_rope, &problem.k_rope}) {
    if (*rows && rows->layout.alignment < 16)
      return "it needs rows that are contiguous and 16-byte aligned";
  }
  return nullptr;
}

}  // namespace fatattn
