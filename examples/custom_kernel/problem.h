// What the kernels are given: out = x x^T.
#pragma once

#include <cstdint>

#include "fatkernels/ptx/variants.h"

struct Problem {
  const struct __half* x;
  float* out;
  int64_t rows, columns;
};
