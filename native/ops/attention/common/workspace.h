// The workspace. Its size is the operation's, so that no kernel or tuning can change it.
#pragma once

#include "ops/attention/common/kernel.h"

namespace fatattn {

// No tuning row may pass these, so that a queried workspace stays large enough.
constexpr int kMostBlocksPerMultiprocessor = 4;
constexpr int kMostSmallBlocks = 8;  // if they have no more rows in all than those may
constexpr int kMostDecodeRows = 32;
constexpr int kMostResidentRows = 256;  // on a multiprocessor; half as many with over 128 channels
constexpr int kFewestDecodeRows = 8;
// The most that a short request has, beside prompts or when invariant.
constexpr int kStepQueries = 8;

// It holds a counter, a summary if there is a mask, partial results, and then any tables or slab.
constexpr int kCounterBytes = 256;
constexpr int kMaskSummaryBytes = 1 << 20;

inline int partials_offset(const AttentionProblem& problem) {
  return kCounterBytes + (problem.mask ? kMaskSummaryBytes : 0);
}

// Enough for every kernel and tuning, and it never shrinks as the batch or the lengths grow.
uint64_t partial_bytes(const AttentionProblem& problem, const TunedTarget& target);

inline uint64_t tables_offset(const AttentionProblem& problem, const TunedTarget& target) {
  return partials_offset(problem) + partial_bytes(problem, target);
}

// A kernel of another project's may need lengths and pages rewritten. For each request there are
// then this many words, and a row of the page table that is padded to whole runs of keys.
constexpr int kTableWordsPerRequest = 132, kTableKeys = 128;

inline int64_t padded_table_width(const AttentionProblem& problem) {
  if (!problem.page_table || problem.page_size == 0) return 0;
  return ceil_div(round_up(problem.max_keys, kTableKeys), problem.page_size);
}

// See mla/staging.h. A query is followed by its factor. A call that needs more gets another kernel.
constexpr int kStagedQueryBytes = 2 * (kLatentDim + kRopeDim) + 16, kMostStagingBytes = 64 << 20;

inline double needed_staging_bytes(const AttentionProblem& problem) {
  if (problem.kv_heads != 1 || problem.value_dim() != kLatentDim ||
      problem.dim() + problem.rope_dim() != kLatentDim + kRopeDim ||
      element_bytes(problem.k.layout.format) != 2)
    return 0;
  const double tokens =
      double(problem.cu_seqlens_q ? 1 : problem.batch) * double(problem.max_queries);
  return (problem.mask ? 8 * double(problem.batch) : 0) +
         (problem.q.layout.format == Type::kF32 ? tokens * problem.heads * kStagedQueryBytes : 0);
}

// It starts where tables or a slab would.
inline uint64_t staging_bytes(const AttentionProblem& problem) {
  if (problem.lacks_room) return 0;
  return round_up(uint64_t(fk::min<double>(needed_staging_bytes(problem), kMostStagingBytes)), 256);
}

// See prefill/slabs.h. It too never shrinks, and is zero where no slab could pay.
uint64_t slab_bytes(const AttentionProblem& problem, const TunedTarget& target);

inline uint64_t workspace_bytes(const AttentionProblem& problem, const TunedTarget& target) {
  const bool has_tables =
      problem.is_latent && has_tier(target.sm, Tier::kTcgen05) && target.options.allow_unverified;
  const double words =
      double(problem.batch) * double(kTableWordsPerRequest + padded_table_width(problem));
  return tables_offset(problem, target) + slab_bytes(problem, target) + staging_bytes(problem) +
         (has_tables ? round_up(uint64_t(fk::min(4 * words, 0x1p34)), 256) : 0);
}

template <class Config>
AttentionParams<Config> params_of(const Pass& pass, const PassPlan& plan, const Config& config,
                                  void* workspace) {
  AttentionParams<Config> params{pass.problem, plan.split, config};
  params.split.partials =
      reinterpret_cast<float*>(static_cast<char*>(workspace) + partials_offset(pass.problem));
  return params;
}

}  // namespace fatattn
