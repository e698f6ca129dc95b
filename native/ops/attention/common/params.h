// What the host tells any attention kernel. The Config is its family's own.
#pragma once

#include "fatkernels/ptx/tensor_map.h"
#include "ops/attention/common/split.h"

namespace fatattn {

template <class Config>
struct AttentionParams {
  AttentionProblem problem;
  KeySplit split;
  Config config;
};

struct QueryHead {
  int32_t query;
  int head;
};

}  // namespace fatattn
