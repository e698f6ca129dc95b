#pragma once

#include "ops/attention/common/kernel.h"
#include "ops/cache/padding.h"

namespace fatattn {

const KernelList<AttentionKernel>& kernels_for(const AttentionProblem& problem);

inline PaddingProblem padding_of(const AttentionProblem& problem) {
  return {problem.out,  problem.lse, problem.cu_seqlens_q, problem.batch, problem.packed_queries,
          problem.heads};
}

extern const CpuKernel<AttentionProblem> kAttentionCpu, kMlaCpu;

}  // namespace fatattn
