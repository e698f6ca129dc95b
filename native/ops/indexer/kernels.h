// The kernels of select_keys, and what logs and explanations say of its problem.
#pragma once

#include "log/usage.h"
#include "ops/indexer/problem.h"
#include "tuning/single_decision.h"

namespace fatattn {

using IndexerKernel = Kernel<IndexerProblem, TunedTarget>;

const KernelList<IndexerKernel>& kernels_for(const IndexerProblem&);
extern const CpuKernel<IndexerProblem> kIndexerCpu;

// It never shrinks as the batch or the page table grows.
uint64_t workspace_bound(const IndexerProblem& problem, const TunedTarget& target);
std::string plan_lines(const IndexerProblem& problem, const Plan& plan);

CallShape shape_of(const IndexerProblem& problem);
Usage usage_of(Operation, const IndexerProblem& problem);
std::string describe(const IndexerProblem& problem);

using IndexerDecision = SingleDecision<IndexerKernel>;

}  // namespace fatattn
