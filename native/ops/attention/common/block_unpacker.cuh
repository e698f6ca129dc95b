// Turns the levels of ggml blocks into their values, as pairs of fp16.
#pragma once

#include "common/formats.h"
#include "fatkernels/ptx/math.cuh"

namespace fatattn::kernels {

using namespace fk::ptx;

// What comes before a block's payload, each in the low half of its word.
struct BlockHead {
  uint32_t scale, minimum;
  uint32_t low_fifths, high_fifths;  // bit 0 is of the slice's first channel, and of the one 16 on
};

// Two channels of two slices, and those 16 further on: [i] has one channel of both.
struct Unpacked {
  Pair low[2], high[2];
};

// Unpacks two slices of blocks together, each in its own half of the registers. A slice takes every
// kStep-th channel.
template <Type kFormat, int kStep = 1>
class BlockUnpacker {
 public:
  FK_DEVICE BlockUnpacker(const BlockHead& first, const BlockHead& second,
                          int headroom = headroom_bits(kFormat))
      : lowered_(headroom * 0x04000400), scale_(halves(first.scale, second.scale)) {
    if constexpr (has_minimum(kFormat))
      minimum_ = f16_mul(halves(first.minimum, second.minimum), kOne - lowered_);
    if constexpr (level_bits(kFormat) == 5) {
      low_fifths_ = halves(first.low_fifths, second.low_fifths);
      high_fifths_ = halves(first.high_fifths, second.high_fifths);
    }
  }

  // The words hold two bytes of the first slice, from `channel`, and then those of the second.
  FK_DEVICE Unpacked operator()(uint32_t low, uint32_t high, int channel) const {
    Unpacked result;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (kFormat == Type::kQ8_0) {
        result.low[i] =
            value(mask_and_flip(low >> (8 * i), 0x00ff00ff, 0x64806480), kOne, kLowBias);
        result.high[i] =
            value(mask_and_flip(high >> (8 * i), 0x00ff00ff, 0x64806480), kOne, kLowBias);
      } else {
        Pair below = mask_and_fill(low >> (8 * i), 0x000f000f, 0x64006400);
        Pair above = mask_and_fill(low >> (8 * i), 0x00f000f0, 0x64006400);
        if constexpr (level_bits(kFormat) == 5) {
          below = mask_and_fill(moved(low_fifths_, channel + kStep * i, 4), 0x00100010, below);
          above = mask_and_fill(moved(high_fifths_, channel + kStep * i, 8), 0x01000100, above);
        }
        result.low[i] = value(below, kOne, kLowBias);
        result.high[i] = value(above, kSixteenth, kHighBias);
      }
    }
    return result;
  }

 private:
  // Under the bits 0x6400 a level n reads as 1024 + n, and a high nibble left in place as
  // 1024 + 16n. These turn either into n - zero, exactly.
  static constexpr Pair kOne = 0x3c003c00, kSixteenth = 0x2c002c00;
  static constexpr Pair kLowBias = (0xe400 + zero_level(kFormat)) * 0x10001u;
  static constexpr Pair kHighBias = (0xd400 + 16 * zero_level(kFormat)) * 0x10001u;

  static FK_DEVICE Pair halves(uint32_t first, uint32_t second) {
    return pick_bytes(first, second, 0x5410);
  }
  static FK_DEVICE uint32_t moved(uint32_t bits, int from, int to) {
    return from < to ? bits << (to - from) : bits >> (from - to);
  }
  // Centring first is exact; folding it into the scale would lose up to half a level.
  FK_DEVICE Pair value(Pair raw, Pair unit, Pair bias) const {
    const Pair level = f16_fma(raw, unit - lowered_, bias - lowered_);
    return has_minimum(kFormat) ? f16_fma(level, scale_, minimum_) : f16_mul(level, scale_);
  }

  Pair lowered_;  // taken from the exponents
  Pair scale_, minimum_;
  uint32_t low_fifths_, high_fifths_;
};

}  // namespace fatattn::kernels
