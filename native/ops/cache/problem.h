// Conversion of rows between formats, which is all of quantize, dequantize and append_kv.
#pragma once

#include "common/codec.h"
#include "common/views.h"

namespace fatattn {

constexpr int kMaxRowAxes = FATATTN_MAX_RANK - 1;

struct StridedRows {
  char* data;
  int64_t strides[kMaxRowAxes];  // innermost first
  RowLayout layout;
};

struct Conversion {
  StridedRows from, to;
  int64_t extents[kMaxRowAxes];  // innermost first; unused axes are 1
  int64_t rows;

  // For append_kv the axes are head and token, and a slot stands for the token in `to`.
  Indices slots;
  int64_t slot_count, page_size;
  HeadValues scale;

  // Work comes in units of one block's worth of channels.
  FK_HD int64_t units_per_row() const { return ceil_div(from.layout.channels, kBlockChannels); }
  FK_HD int64_t units() const { return rows * units_per_row(); }

  FK_HD void convert(int64_t unit) const {
    const int64_t block = unit % units_per_row();
    int64_t row = unit / units_per_row();
    const char* source = from.data;
    char* target = to.data;
    float divisor = 1;
    if (slots) {
      const int64_t head = row % extents[0], token = row / extents[0], slot = slots.at(token);
      if (slot < 0 || slot >= slot_count) return;
      source += head * from.strides[0] + token * from.strides[1];
      target += head * to.strides[0] + slot % page_size * to.strides[1] +
                slot / page_size * to.strides[2];
      divisor = scale.at(int(head));
      if (divisor == 0) divisor = kInfinity;  // only zeros can be read back
    } else {
      for (int axis = 0; row != 0; row /= extents[axis++]) {
        source += row % extents[axis] * from.strides[axis];
        target += row % extents[axis] * to.strides[axis];
      }
    }

    constexpr int kVec8s = kBlockChannels / kVec8;
    float values[kBlockChannels];
    with_format(from.layout.format, [&](auto tag) {
      FK_UNROLL
      for (int i = 0; i < kVec8s; ++i) {
        const Vec8 vec8 = read_vec8<decltype(tag)::value>(from.layout, source, block * kVec8s + i);
        FK_UNROLL
        for (int j = 0; j < kVec8; ++j) values[i * kVec8 + j] = vec8.values[j];
      }
    });
    if (divisor != 1) {
      FK_UNROLL
      for (float& value : values) value /= divisor;
    }
    with_format(to.layout.format, [&](auto tag) {
      constexpr Type kFormat = decltype(tag)::value;
      if constexpr (is_block(kFormat)) {
        write_block<kFormat>(target + block * block_bytes(kFormat), values);
      } else {
        FK_UNROLL
        for (int i = 0; i < kVec8s; ++i) {
          write_vec8<kFormat>(to.layout, target, block * kVec8s + i, values + i * kVec8);
        }
      }
    });
  }
};

// One launch converts K and V together.
struct ConvertProblem {
  Conversion first, second;

  FK_HD int64_t units() const { return first.units() + second.units(); }

  FK_HD void run(int64_t unit) const {
    const bool is_second = unit >= first.units();
    (is_second ? second : first).convert(is_second ? unit - first.units() : unit);
  }
};

}  // namespace fatattn
