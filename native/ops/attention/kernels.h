#pragma once

#include "ops/attention/common/kernel.h"
#include "ops/attention/padding.h"

namespace fatattn {

const KernelList<AttentionKernel>& kernels_for(const AttentionProblem& problem);

extern const CpuKernel<AttentionProblem> kAttentionCpu, kMlaCpu;

// Whether the Hopper decode kernel, which must take the pass, would need less time than this.
bool is_quick_on_hopper(const Pass& pass, const TunedTarget& target, float most_us);

}  // namespace fatattn
