// What all of the MLA kernels ask of a problem.
#pragma once

#include "ops/attention/problem.h"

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
  const Type type = problem.q.layout.format;
  if (type == Type::kF32 || problem.k.layout.format != type)
    return "it needs q and the cache both fp16 or both bf16";
  if (problem.value_dim() != kLatentDim ||
      problem.dim() + problem.rope_dim() != kLatentDim + kRopeDim ||
      (problem.q_rope && problem.dim() != kLatentDim)) {
    return "it needs 512 latent channels, which are the values, and 64 rope channels";
  }
  for (const Rows* rows : {&problem.q, &problem.k, &problem.q_rope, &problem.k_rope}) {
    if (*rows && rows->layout.alignment < 16)
      return "it needs rows that are contiguous and 16-byte aligned";
  }
  return nullptr;
}

}  // namespace fatattn
