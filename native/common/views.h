// Small typed views of the arrays of a problem.
#pragma once

#include <type_traits>

#include "common/codec.h"

namespace fatattn {

// Indices are never negative; saying so saves a GPU the sign extension and a third of the multiply.
template <class Int>
FK_HD int64_t offset_of(Int index, int64_t stride) {
  return int64_t(std::make_unsigned_t<Int>(index)) * stride;
}

// Rows addressed by [outer, token, head]. The outer axis is the request or the page; packed arrays
// have none, and its stride is zero.
struct Rows {
  char* data;
  int64_t outer_stride;
  int64_t token_stride;
  int64_t head_stride;
  RowLayout layout;

  template <class Int>
  FK_HD char* at(Int outer, Int token, int head) const {
    return data + offset_of(outer, outer_stride) + offset_of(token, token_stride) +
           offset_of(head, head_stride);
  }

  FK_HD explicit operator bool() const { return layout.format != Type::kNone; }

  // For fp32, fp16 and bf16.
  FK_HD float read(const char* row, int channel = 0) const {
    return load_float(layout.format, row + offset_of(channel, layout.channel_stride));
  }
  FK_HD void write(char* row, int channel, float value) const {
    store_float(layout.format, row + offset_of(channel, layout.channel_stride), value);
  }
};

struct PlainLoad {
  template <class T>
  static FK_HD T from(const char* address) {
    return load_as<T>(address);
  }
};

// A vector or matrix of int32 or int64.
struct Indices {
  const char* data;
  int64_t row_stride;
  int64_t stride;
  bool is_given;  // a query may name an array without pointing at one
  bool is_wide;

  FK_HD explicit operator bool() const { return is_given; }

  template <class Load = PlainLoad>
  FK_HD int64_t at(int64_t index, int64_t row = 0) const {
    const char* address = data + row * row_stride + index * stride;
    return is_wide ? Load::template from<int64_t>(address) : Load::template from<int32_t>(address);
  }

  // The memory that holds `rows` vectors of `count`, as an offset from `data` and a size.
  struct Extent {
    int64_t lowest, bytes;
  };
  Extent extent(int64_t count, int64_t rows = 1) const {
    if (!is_given || count == 0 || rows == 0) return {};
    const int64_t along = (count - 1) * stride, across = (rows - 1) * row_stride;
    const int64_t lowest = fk::min<int64_t>(along, 0) + fk::min<int64_t>(across, 0);
    return {lowest, along + across - 2 * lowest + (is_wide ? 8 : 4)};
  }

  FK_HD const char* entry(int32_t index, int32_t row) const {
    return data + offset_of(row, row_stride) + offset_of(index, stride);
  }

  // For page numbers, which fit 31 bits where this is used.
  FK_HD uint32_t low_word(int32_t index, int32_t row) const {
    const auto* word = reinterpret_cast<const uint32_t*>(entry(index, row));
#ifdef __CUDA_ARCH__
    return __ldca(word);
#else
    return *word;
#endif
  }

  // An entry of a vector, clamped to [0, limit].
  template <class Load, class Int>
  FK_HD Int bounded(Int index, Int limit) const {
    const char* address = data + offset_of(index, stride);
    const uint32_t low = Load::template from<uint32_t>(address);
    const int32_t high = is_wide ? Load::template from<int32_t>(address + 4) : int32_t(low) >> 31;
    return high < 0 ? 0 : Int(fk::min(uint64_t(high) << 32 | low, uint64_t(limit)));
  }

  // Sequence `index` of `total` packed tokens. `count` comes in as the most that it may be.
  template <class Load, class Int>
  FK_HD void slice(Int index, Int total, Int& first, Int& count) const {
    first = bounded<Load>(index, total);
    count = fk::clamp<Int>(bounded<Load>(index + 1, total) - first, 0, count);
  }
};

// A float per head, and perhaps per request; `uniform` stands in when there is no array.
struct HeadValues {
  const char* data;
  int64_t request_stride;
  int64_t head_stride;
  Type type;
  float uniform;

  FK_HD bool is_array() const { return type != Type::kNone; }
  bool is_one() const { return !is_array() && uniform == 1; }

  template <class Int = int>
  FK_HD float at(int head, Int request = 0) const {
    if (!is_array()) return uniform;
    return load_float(type,
                      data + offset_of(request, request_stride) + offset_of(head, head_stride));
  }
};

}  // namespace fatattn
