// What a run of attention or mla checks, beyond its query.
#pragma once

#include "api/call.h"
#include "api/overlap.h"
#include "ops/attention/problem.h"

namespace fatattn {

void check_overlaps(const fatattn_attention_args& args, const fatattn_tensor& workspace);
void check_overlaps(const fatattn_mla_args& args, const fatattn_tensor& workspace);

// Of the offsets, the lengths and the pages in use; see api/index_checks.h.
void check_lengths(const Call& call, AttentionProblem problem, int64_t table_width);

}  // namespace fatattn
