#pragma once

#include "api/tensor.h"
#include "ops/kda/problem.h"

namespace fatattn {

// Checks everything that the host can see.
KdaProblem read_kda(const fatattn_kda_args& args, Purpose purpose);

}  // namespace fatattn
