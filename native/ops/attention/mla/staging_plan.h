// The host side of staging.h.
#pragma once

#include "ops/attention/common/workspace.h"
#include "ops/attention/mla/staging.h"

namespace fatattn {

inline const char* staging_refusal(const Pass& pass, const TunedTarget& target) {
  const AttentionProblem& problem = pass.problem;
  const Mask& mask = problem.mask;
  const bool has_floats = problem.q.layout.format == Type::kF32;
  if (mask &&
      (mask.type != Type::kF16 || mask.head_stride || !mask.is_aligned() || mask.keys % kVec8))
    return "it needs one fp16 mask for all heads, in rows of whole 16-byte chunks";
  if (mask && pass.planned_queries > kStepQueries) return "it takes a mask for up to 8 queries";
  if (has_floats && target.options.batch_invariant)
    return "under batch_invariant it needs q in fp16 or bf16";
  if (has_floats &&
      (problem.q.layout.alignment < 16 || (problem.q_rope && problem.q_rope.layout.alignment < 16)))
    return "it needs rows that are contiguous and 16-byte aligned";
  if (needed_staging_bytes(problem) > 0 && problem.lacks_room)
    return "the workspace is smaller than the query's size";
  if (needed_staging_bytes(problem) > kMostStagingBytes)
    return "it takes up to 64 MB of fp32 queries, once they are rounded";
  return nullptr;
}

struct Staging {
  StagingParams params;
  AttentionProblem staged;  // as the main kernel sees it

  // While planning, there is no room yet.
  explicit Staging(const AttentionProblem& problem, const char* room = nullptr)
      : params{problem, {}, nullptr, nullptr, 0, 0}, staged(problem) {
    if (needed_staging_bytes(problem) == 0) return;
    uint64_t at = reinterpret_cast<uint64_t>(room);
    if (problem.q.layout.format == Type::kF32) at += stage_queries(at);
    if (!problem.mask) return;
    params.mask_blocks = int32_t(problem.batch);
    params.plain_ends = reinterpret_cast<int32_t*>(at);
    params.key_ends = reinterpret_cast<int32_t*>(at + 4 * problem.batch);
    staged.kv_lens = {reinterpret_cast<const char*>(params.key_ends), 0, 4, true, false};
  }

  bool is_needed() const { return params.mask_blocks + params.query_rows > 0; }

  Launch launch() const {
    return {.group = Group::mla_staging,
            .grid = {params.mask_blocks + ceil_div(params.query_rows, kStagingThreads / kWarpSize)},
            .threads = kStagingThreads,
            .pdl = true};
  }

 private:
  // Gives their bytes.
  uint64_t stage_queries(uint64_t at) {
    const AttentionProblem& problem = params.problem;
    const int64_t token_bytes = int64_t{problem.heads} * kStagedQueryBytes,
                  request_bytes = problem.max_queries * token_bytes,
                  bytes = (problem.cu_seqlens_q ? 1 : problem.batch) * request_bytes;
    params.query_rows = int32_t(bytes / kStagedQueryBytes);
    params.queries =
        staged.q = {reinterpret_cast<char*>(at),
                    problem.cu_seqlens_q ? 0 : request_bytes,
                    token_bytes,
                    kStagedQueryBytes,
                    {problem.k.layout.format, 16, kLatentDim + kRopeDim, 2, at + bytes}};
    staged.q_rope = {};
    return bytes;
  }
};

}  // namespace fatattn
