// The attention kernels. Each family's *_plan.cpp defines its own.
#pragma once

#include "ops/attention/select.h"

namespace fatattn {

extern const Candidate kDecodeMma, kPrefillWgmma, kPrefillMma, kDecodeSimt, kPrefillSimt;
extern const Candidate kMlaTcgen05, kMlaWgmma, kMlaMma;

// Best first.
inline const Candidate& candidate_of(const AttentionProblem& problem, int rank) {
  static constexpr const Candidate* kLists[2][kAttentionCandidateCount] = {
      {&kDecodeMma, &kPrefillWgmma, &kPrefillMma, &kDecodeSimt, &kPrefillSimt},
      {&kMlaTcgen05, &kMlaWgmma, &kMlaMma, &kPrefillMma, &kPrefillSimt}};
  return *kLists[problem.is_latent][rank];
}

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

// Of the kernels that read the cache in whole vec8s.
inline const char* vec8_refusal(const AttentionProblem& problem) {
  if (problem.dim() % kVec8 || problem.value_dim() % kVec8) {
    return "it needs head sizes that are multiples of 8";
  }
  for (const RowLayout& layout : {problem.k.layout, problem.v.layout}) {
    if (is_block(layout.format) || layout.has_aligned_vec8s()) continue;
    return "it needs k and v rows that are contiguous and 16-byte aligned (8-byte for fp8)";
  }
  return nullptr;
}

inline bool suits_tma(const AttentionProblem& problem, const Rows& cache) {
  const auto fits = [](int64_t stride) { return stride >= 0 && stride < int64_t{1} << 40; };
  return cache.layout.format == working_type(problem) && problem.max_keys > 0 &&
         cache.token_stride > 0 && fits(cache.token_stride) && fits(cache.head_stride) &&
         fits(cache.outer_stride);
}

// Of all the kernels that are made for MLA.
const char* latent_refusal(const AttentionProblem& problem);

// Where the rope channels are, in a problem that those take.
Rows rope_of(Rows joined, const Rows& rope);

// What CUTLASS's kernel needs in the workspace, after the partial results.
uint64_t tcgen05_index_bytes(const AttentionProblem& problem, const Target& target);

// For kernels that treat an unpaged cache as one endless page.
inline Divisor endless_page_size(const AttentionProblem& problem) {
  return Divisor(int32_t(problem.page_table ? fk::max<int64_t>(problem.page_size, 1) : 1 << 30));
}

}  // namespace fatattn
