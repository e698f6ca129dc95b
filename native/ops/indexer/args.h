#pragma once

#include "api/tensor.h"
#include "ops/indexer/problem.h"

namespace fatattn {

// Checks everything about a select_keys call that can be known without reading an array.
IndexerProblem read_indexer(const fatattn_select_keys_args& args, Purpose purpose);

}  // namespace fatattn
