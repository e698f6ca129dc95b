#pragma once

#include "ops/attention/common/kernel.h"
#include "ops/attention/padding.h"

namespace fatattn {

const KernelList<AttentionKernel>& kernels_for(const AttentionProblem& problem);

extern const CpuKernel<AttentionProblem> kAttentionCpu, kMlaCpu;

// By the models of Hopper's kernels. The first is infinite for a pass that its kernel refuses.
float hopper_decode_us(const Pass& pass, const TunedTarget& target);
float hopper_prefill_us(const AttentionProblem& problem, const TunedTarget& target);
float hopper_bytes_per_us(const TunedTarget& target);

}  // namespace fatattn
