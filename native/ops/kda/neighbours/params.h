#pragma once

#include "ops/kda/conv.h"
#include "ops/kda/norm.h"
#include "ops/kda/step_rows.h"

namespace fatattn {

constexpr int kNeighbourThreads = 128;
enum NeighbourVariant {
  kConvVariant,
  kConvF16Variant,
  kConvBf16Variant,
  kNormVariant,
  kQuadNormVariant,
  kConvStepVariant
};

struct ConvStepParams {
  int32_t channels;
  Activation activation;
  Sequences sequences;
  StepRows x, weight, bias, state, out;
  const char* has_state;
  int32_t has_state_stride;
};

}  // namespace fatattn
