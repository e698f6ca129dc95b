// Turns fp8 into fp16, exactly.
#pragma once

#include "common/formats.h"
#include "fatkernels/ptx/grid.cuh"
#include "fatkernels/ptx/math.cuh"

namespace fatattn::kernels {

using namespace fk::ptx;

// Bytes kFirst and kSecond of a word.
template <Type kFormat, int kFirst, int kSecond>
FK_DEVICE Pair unpack_fp8(uint32_t word) {
  if constexpr (kFormat == Type::kE5m2) {
    return pick_bytes(word, 0, kSecond << 12 | kFirst << 4 | 0x0404);
  } else if constexpr (kArch >= 89) {
    // The instruction can read either half of a register, if it is not shifted there.
    constexpr bool kIsHalf = kFirst % 2 == 0 && kSecond == kFirst + 1;
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;"
        : "=h"(halves[0]), "=h"(halves[1])
        : "r"(kIsHalf ? word : pick_bytes(word, 0, kSecond << 4 | kFirst)));
    Pair pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[kIsHalf ? kFirst / 2 : 0]));
    return pair;
  } else {
    // With its sign doubled and one copy cleared, e4m3 reads as fp16 at 1/256 of its value.
    const Pair extended = pick_bytes(word, 0, 0x8080 | kSecond * 0x1100 | kFirst * 0x11);
    const Pair small = extended * 128 & 0xbf80bf80;
    // Times 36,000, only the code for NaN overflows, and zero times that is NaN.
    return f16_fma(f16_mul(small, 0x78657865), 0, f16_mul(small, 0x5c005c00));
  }
}

}  // namespace fatattn::kernels
