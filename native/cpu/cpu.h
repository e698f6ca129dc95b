// The host back end: portable C++ in fp32, over the threads this process may use.
#pragma once

#include "core/attention.h"
#include "core/cache.h"
#include "core/kda.h"
#include "core/merge.h"
#include "core/padding.h"

namespace fatattn::cpu {

void run(const AttentionProblem& problem);
void run(const KdaProblem& problem);
void run(const ConvertProblem& problem);
void run(const MergeProblem& problem);
void run(const PaddingProblem& problem);

}  // namespace fatattn::cpu
