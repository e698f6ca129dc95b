// Checks of what the index arrays hold: always on the CPU, and on a GPU under `validate`.
#pragma once

#include "api/call.h"

namespace fatattn {

void check_lengths(const Call& call, AttentionProblem problem, int64_t table_width);

void check_sequences(const Call& call, const KdaProblem& problem);

void check_slots(const Call& call, const char* name, const Indices& slots, int64_t count,
                 int64_t slot_count);

}  // namespace fatattn
