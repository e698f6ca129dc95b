// Aligned runs of four channels of any float type, moved with no branch.
#pragma once

#include "common/views.h"
#include "fatkernels/ptx/copy.cuh"
#include "fatkernels/ptx/math.cuh"

namespace fatattn::kernels {

// As they were loaded: nothing waits for them until they are read.
struct PendingQuad {
  uint32_t word[4];

  // Zeros past the row's end.
  FK_DEVICE void fetch(const RowLayout& layout, const char* row, int first, bool is_wanted = true) {
    const bool is_real = is_wanted && first < int(layout.channels);
    const bool is_wide = layout.format == Type::kF32;
    *this = {};
    asm volatile(
        "{ .reg .pred p, q; setp.ne.u32 p, %5, 0; setp.ne.u32 q, %6, 0; @p ld.global.v4.b32 "
        "{%0,%1,%2,%3}, [%4]; @q ld.global.v2.b32 {%0,%1}, [%4]; }"
        : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3])
        : "l"(ptx::stepped(row, first, is_wide ? 4 : 2)), "r"(int(is_real && is_wide)),
          "r"(int(is_real && !is_wide))
        : "memory");
  }

  FK_DEVICE float at(Type type, int i) const {
    return widened(type, type == Type::kF32 ? word[i] : word[i / 2] >> i % 2 * 16);
  }

  FK_DEVICE float4 values(Type type) const {
    return {at(type, 0), at(type, 1), at(type, 2), at(type, 3)};
  }
};

// Nothing past the row's end.
FK_DEVICE void store_quad(const RowLayout& layout, char* row, int first, const float (&values)[4]) {
  const bool is_real = first < int(layout.channels), is_wide = layout.format == Type::kF32;
  const auto pair = [&](int i) {
    return layout.format == Type::kBf16 ? ptx::pack_bf16(values[i], values[i + 1])
                                        : ptx::pack_f16(values[i], values[i + 1]);
  };
  ptx::store_if(is_real && is_wide, row + 4 * first, bit_cast<uint4>(values));
  ptx::store_if(is_real && !is_wide, row + 2 * first, Words<8>{{pair(0), pair(2)}});
}

}  // namespace fatattn::kernels
