// The attention kernels. Each family's *_plan.cpp defines its own.
#pragma once

#include "dispatch/select.h"

namespace fatattn {

extern const Candidate kDecodeMma, kDecodeSimt, kPrefillSimt;

// Best first.
inline constexpr const Candidate* kAttentionCandidates[kAttentionCandidateCount] = {
    &kDecodeMma, &kDecodeSimt, &kPrefillSimt};

inline bool has_f32_cache(const AttentionProblem& problem) {
  return problem.k.layout.format == Type::kF32 || problem.v.layout.format == Type::kF32;
}

}  // namespace fatattn
