// Validates the arguments of fatattn_mla, which is attention over one KV head.
#pragma once

#include "api/tensor.h"
#include "ops/attention/problem.h"

namespace fatattn {

AttentionProblem read_mla(const fatattn_mla_args& args, Purpose purpose);

}  // namespace fatattn
