// Checks of what the index and scale arrays hold: always on the CPU, and on a GPU under `validate`.
#pragma once

#include <vector>

#include "api/call.h"

namespace fatattn {

void check_lengths(const Call& call, AttentionProblem problem, int64_t table_width);

void check_sequences(const Call& call, const KdaProblem& problem);

void check_scales(const Call& call, const HeadValues& k_scale, const HeadValues& v_scale,
                  int64_t kv_heads);

// Gives the slots in use, or none if it does not check.
std::vector<int64_t> checked_slots(const Call& call, const char* name, const Indices& slots,
                                   int64_t count, int64_t slot_count);

}  // namespace fatattn
