#pragma once

#include "ops/attention/common/kernel.h"
#include "ops/attention/padding.h"

namespace fatattn {

const KernelList<AttentionKernel>& kernels_for(const AttentionProblem& problem);

extern const CpuKernel<AttentionProblem> kAttentionCpu, kMlaCpu;

// By the Hopper decode kernel's model, for a pass that it takes.
float hopper_decode_us(const Pass& pass, const TunedTarget& target);
float hopper_bytes_per_us(const TunedTarget& target);

}  // namespace fatattn
