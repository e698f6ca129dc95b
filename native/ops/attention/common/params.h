// What the host tells any attention kernel. The Config is its family's own.
#pragma once

#include "fatkernels/ptx/tensor_map.h"
#include "ops/attention/common/split.h"

namespace fatattn {

// In Turing's images, variants that need more, or bf16, only trap. They are never chosen for them.
constexpr int kTuringSharedBytes = 64 << 10;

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
