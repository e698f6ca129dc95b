// Carries out a decision.
#pragma once

#include "fatkernels/runtime/gpu.h"
#include "ops/attention/select.h"
#include "ops/kda/kernels.h"

namespace fatattn {

void run_attention(const AttentionProblem& problem, const Decision& decision, void* workspace,
                   gpu::Stream& stream);

void run_kda(const KdaProblem& problem, const KdaDecision& decision, void* workspace,
             gpu::Stream& stream);

void set_log_callback(fatattn_log_callback callback, void* user_data);

}  // namespace fatattn
