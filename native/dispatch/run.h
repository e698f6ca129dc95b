// Carries out a decision.
#pragma once

#include "dispatch/gpu.h"
#include "dispatch/kda_plan.h"
#include "dispatch/select.h"

namespace fatattn {

void run_attention(const AttentionProblem& problem, const Decision& decision, void* workspace,
                   gpu::Queue& queue);

void run_kda(const KdaProblem& problem, const KdaDecision& decision, void* workspace,
             gpu::Queue& queue);

void set_log_callback(fatattn_log_callback callback, void* user_data);

}  // namespace fatattn
