// What several families ask of a problem, and how they say no.
#pragma once

#include "ops/attention/common/kernel.h"

namespace fatattn {

inline constexpr char kF32CacheRefusal[] = "an fp32 cache is computed in fp32";
inline constexpr char kHeadSizeRefusal[] = "it takes head sizes up to 256";
inline constexpr char kPageSizeRefusal[] = "it needs pages of a multiple of 16 tokens";
inline constexpr char kCounterRefusal[] = "the call is too large for its 32-bit counters";
inline constexpr char kSharedMemoryRefusal[] = "its tile does not fit this GPU's shared memory";

inline bool has_f32_cache(const AttentionProblem& problem) {
  return problem.k.layout.format == Type::kF32 || problem.v.layout.format == Type::kF32;
}

// Whether every request is known to have `likely_queries`.
inline bool has_even_queries(const AttentionProblem& problem) {
  return !problem.cu_seqlens_q || problem.packed_queries == problem.batch * problem.likely_queries;
}

// What prefill multiplies in. Queries are cheaper to convert than a cache, and narrow formats turn
// into fp16 in fewer instructions.
inline Type working_type(const AttentionProblem& problem) {
  const Type q = problem.q.layout.format, k = problem.k.layout.format;
  if (k != Type::kBf16 && problem.v.layout.format != Type::kBf16) return Type::kF16;
  return q != Type::kF32 ? q : k == Type::kBf16 ? Type::kBf16 : Type::kF16;
}

inline bool converts_cache(const AttentionProblem& problem) {
  const Type type = working_type(problem);
  return problem.k.layout.format != type || problem.v.layout.format != type;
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

// Of the MLA kernels.
inline const char* latent_shape_refusal(const AttentionProblem& problem) {
  if (element_bytes(problem.q.layout.format) != 2 ||
      (problem.k.layout.format != Type::kF16 && problem.k.layout.format != Type::kBf16))
    return "it needs q and the cache in fp16 or bf16";
  if (problem.value_dim() != kLatentDim ||
      problem.dim() + problem.rope_dim() != kLatentDim + kRopeDim ||
      (problem.q_rope && problem.dim() != kLatentDim)) {
    return "it needs 512 latent channels, which are the values, and 64 rope channels";
  }
  return nullptr;
}

inline bool suits_tma(const AttentionProblem& problem, const Rows& cache) {
  const auto fits = [](int64_t stride) { return stride >= 0 && stride < int64_t{1} << 40; };
  return problem.max_keys > 0 && cache.token_stride > 0 && fits(cache.token_stride) &&
         fits(cache.head_stride) && fits(cache.outer_stride);
}

// For kernels that treat an unpaged cache as one endless page.
inline Divisor endless_page_size(const AttentionProblem& problem) {
  return Divisor(int32_t(problem.page_table ? fk::max<int64_t>(problem.page_size, 1) : 1 << 30));
}

inline TensorMap map_cache(const AttentionProblem& problem, const Rows& cache, int box_keys) {
  const int64_t tokens = problem.page_table     ? problem.page_size
                         : problem.cu_seqlens_k ? problem.packed_keys
                                                : problem.max_keys;
  return gpu::map_for_tma({cache.data,
                           {cache.layout.channels, tokens, problem.kv_heads,
                            problem.page_table ? problem.pages : problem.batch},
                           {cache.token_stride, cache.head_stride, cache.outer_stride}},
                          box_keys);
}

}  // namespace fatattn
