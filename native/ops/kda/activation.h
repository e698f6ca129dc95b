#pragma once

#include "common/formats.h"

namespace fatattn {

enum class Activation : int32_t {
  kSilu = FATATTN_ACTIVATION_SILU,
  kSigmoid = FATATTN_ACTIVATION_SIGMOID,
  kNone = FATATTN_ACTIVATION_NONE,
};

FK_HD float activated(Activation activation, float x) {
  const float gated =
      fk::quick_divide(activation == Activation::kSilu ? x : 1, 1 + fk::quick_exp(-x));
  return activation == Activation::kNone ? x : gated;
}

}  // namespace fatattn
