// The attention kernels. Each family's *_plan.cpp defines its own.
#pragma once

#include "dispatch/select.h"

namespace fatattn {

extern const Candidate kDecodeMma, kPrefillWgmma, kPrefillMma, kDecodeSimt, kPrefillSimt;

// Best first.
inline constexpr const Candidate* kAttentionCandidates[kAttentionCandidateCount] = {
    &kDecodeMma, &kPrefillWgmma, &kPrefillMma, &kDecodeSimt, &kPrefillSimt};
// The tensor-core kernel that takes the most. Its refusal is the cause of a fallback.
constexpr int kBroadestCandidate = 2;

inline constexpr char kF32CacheRefusal[] = "an fp32 cache is computed in fp32";
inline constexpr char kHeadSizeRefusal[] = "it takes head sizes up to 256";
inline constexpr char kCounterRefusal[] = "the call is too large for its 32-bit counters";
inline constexpr char kSharedMemoryRefusal[] = "its tile does not fit this GPU's shared memory";

inline bool has_f32_cache(const AttentionProblem& problem) {
  return problem.k.layout.format == Type::kF32 || problem.v.layout.format == Type::kF32;
}

// What prefill multiplies in.
inline Type working_type(const AttentionProblem& problem) {
  if (problem.q.layout.format != Type::kF32) return problem.q.layout.format;
  return problem.k.layout.format == Type::kBf16 ? Type::kBf16 : Type::kF16;
}

// Of the kernels that read the cache in whole octets.
inline const char* octet_refusal(const AttentionProblem& problem) {
  if (problem.dim() % kOctet || problem.value_dim() % kOctet) {
    return "it needs head sizes that are multiples of 8";
  }
  for (const RowLayout& layout : {problem.k.layout, problem.v.layout}) {
    if (is_block(layout.format) || layout.has_aligned_octets()) continue;
    return "it needs k and v rows that are contiguous and 16-byte aligned (8-byte for fp8)";
  }
  return nullptr;
}

}  // namespace fatattn
