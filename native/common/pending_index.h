// An entry of an array of indices, on its way: nothing waits for it until it is read.
#pragma once

#include "common/views.h"

namespace fatattn {

// Zero if there is no array. Its words are loaded as floats would be.
struct PendingIndex {
  bool is_wide;
  uint32_t low, high;

  template <class Int>
  FK_HD PendingIndex(const Indices& indices, Int index, int32_t row = 0)
      : is_wide(indices.is_wide) {
    const int64_t offset = offset_of(index, indices.stride) + offset_of(row, indices.row_stride);
    low = load_float_bits_if(bool(indices), Type::kF32, indices.data, offset);
    high = load_float_bits_if(is_wide, Type::kF32, indices.data, offset + 4);
  }

  FK_HD int64_t value() const {
    return is_wide ? int64_t(uint64_t{high} << 32 | low) : int32_t(low);
  }

  // From 0 to `limit`.
  FK_HD int32_t bounded(int32_t limit) const {
    return int32_t(is_wide ? high : low) < 0 ? 0
           : high                            ? limit
                                             : int32_t(fk::min(low, uint32_t(limit)));
  }
};

#ifdef __CUDACC__
// For an index that a whole block shares. Otherwise its entry goes to a uniform register, and is
// waited for at once.
FK_DEVICE int32_t divergent(int32_t index) { return index + threadIdx.y; }
#endif

}  // namespace fatattn
