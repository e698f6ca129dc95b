// Arrays as the two sides of a conversion.
#pragma once

#include "api/tensor.h"
#include "ops/cache/problem.h"

namespace fatattn {

inline StridedRows strided_rows(const Tensor& tensor, const RowLayout& layout) {
  StridedRows rows{tensor.data(), {}, layout};
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis)
    rows.strides[axis] = tensor.stride(-2 - axis);
  return rows;
}

// A conversion of every row of `from`, with the target still to be filled in.
inline Conversion conversion_from(const Tensor& from, const RowLayout& layout) {
  Conversion conversion{};
  conversion.from = strided_rows(from, layout);
  conversion.rows = 1;
  for (int axis = 0; axis < kMaxRowAxes; ++axis) {
    conversion.extents[axis] = axis + 1 < from.rank() ? from.size(-2 - axis) : 1;
    conversion.rows *= conversion.extents[axis];
  }
  return conversion;
}

}  // namespace fatattn
