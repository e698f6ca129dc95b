#pragma once

#include "ops/attention/problem.h"
#include "ops/cache/padding.h"

namespace fatattn {

FK_HD PaddingProblem padding_of(const AttentionProblem& problem) {
  return {problem.out,  problem.lse, problem.cu_seqlens_q, problem.batch, problem.packed_queries,
          problem.heads};
}

}  // namespace fatattn
