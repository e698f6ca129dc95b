// llama.cpp passes fp32 queries, and lengths only as a mask. A small kernel runs first and rewrites
// both into the workspace: the queries in the cache's type, and for each request where the mask
// first alters a score and where its last visible key lies. The main kernel reads the mask itself
// only between those two.
#pragma once

#include "ops/attention/problem.h"

namespace fatattn {

constexpr int kStagingThreads = 1024;

struct StagingParams {
  AttentionProblem problem;  // as it was given
  Rows queries;
  int32_t *plain_ends, *key_ends;
  int32_t mask_blocks;  // the first of the grid, one for each request
  int32_t query_rows;   // zero if they stay where they are
};

}  // namespace fatattn
