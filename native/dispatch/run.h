// Carries out a decision.
#pragma once

#include "dispatch/gpu.h"

namespace fatattn {

void run_attention(const AttentionProblem& problem, const Decision& decision, void* workspace,
                   gpu::Queue& queue);

void set_log_callback(fatattn_log_callback callback, void* user_data);

}  // namespace fatattn
