// The calls of mla that the gathering kernels serve.
#pragma once

#include "api/tensor.h"
#include "ops/gather/problem.h"

namespace fatattn {

bool needs_gathering(const fatattn_mla_args& args);

// Checks everything that can be known without reading an array.
GatherProblem read_gather(const fatattn_mla_args& args, Purpose purpose);

}  // namespace fatattn
