// The host back end: portable C++ in fp32, over the threads this process may use.
#pragma once

#include "ops/attention/problem.h"
#include "ops/cache/merge.h"
#include "ops/cache/padding.h"
#include "ops/cache/problem.h"
#include "ops/kda/problem.h"

namespace fatattn::cpu {

void run(const AttentionProblem& problem);
void run(const KdaProblem& problem);
void run(const ConvertProblem& problem);
void run(const MergeProblem& problem);
void run(const PaddingProblem& problem);

}  // namespace fatattn::cpu
