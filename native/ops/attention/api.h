// The calls of mla that need no gathering. Its entry points are in ops/gather.
#pragma once

#include "fatattn/fatattn.h"

namespace fatattn {

void query_dense_mla(const fatattn_mla_args& args, fatattn_plan* plan);
void run_dense_mla(const fatattn_mla_args& args);

}  // namespace fatattn
