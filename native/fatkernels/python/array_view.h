// Where an array's elements are.
#pragma once

#include "fatkernels/python/dlpack/dlpack.h"

namespace fk {

struct ArrayView {
  static constexpr int kMostAxes = 8;

  const char* name;  // of the argument
  void* data;
  DLDataType type;
  int rank;
  int64_t shape[kMostAxes];
  int64_t strides[kMostAxes];  // in bytes
};

}  // namespace fk
