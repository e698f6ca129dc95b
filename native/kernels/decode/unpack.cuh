// Turns fp8 and ggml blocks into pairs of fp16, in registers, ready for the tensor cores.
#pragma once

#include "core/formats.h"
#include "device/grid.cuh"
#include "device/math.cuh"

namespace fatattn::kernels {

using namespace device;

// Bytes kFirst and kSecond of a word.
template <Type kFormat, int kFirst, int kSecond>
FATATTN_DEVICE Pair unpack_fp8(uint32_t word) {
  if constexpr (kFormat == Type::kE5m2) {
    return pick_bytes(word, 0, kSecond << 12 | kFirst << 4 | 0x0404);
  } else if constexpr (kArch >= 89) {
    const uint32_t two =
        kSecond == kFirst + 1 ? word >> (8 * kFirst) : pick_bytes(word, 0, kSecond << 4 | kFirst);
    Pair pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(two)));
    return pair;
  } else {
    // Moved down one bit, e4m3 reads as fp16 at 1/256 of its value. Only NaN carries into bit 14.
    const Pair high = unpack_fp8<Type::kE5m2, kFirst, kSecond>(word);
    const Pair magnitude = high >> 1 & 0x3f803f80;
    const Pair signed_value = mask_and_fill(high, 0x80008000, magnitude);
    return f16_mul(mask_and_fill(magnitude + 0x00800080, 0x40004000, signed_value), 0x5c005c00);
  }
}

// A block's values can pass fp16's range. Unpacked at 2^-headroom of their size they cannot, and
// the coarser subnormals cost under 4e-6, far less than the format's own step.
FATATTN_HD constexpr int headroom_bits(Type format) {
  return is_block(format) ? level_bits(format) - !has_minimum(format) : 0;
}

// Constants that turn raw levels into (level - zero) x 2^-headroom, exactly. Under the bits 0x6400
// a level n reads as 1024 + n, and a high nibble left in place as 1024 + 16 n.
template <Type kFormat>
struct Centring {
  Pair unit, low_bias, sixteenth, high_bias;

  FATATTN_DEVICE explicit Centring(bool with_headroom) {
    const Pair exponent = with_headroom ? headroom_bits(kFormat) * 0x04000400 : 0;
    unit = 0x3c003c00 - exponent;
    sixteenth = 0x2c002c00 - exponent;
    low_bias = (0xe400 + zero_level(kFormat)) * 0x10001u - exponent;         // -(1024 + zero)
    high_bias = (0xd400 + 16 * zero_level(kFormat)) * 0x10001u - exponent;  // -(64 + zero)
  }
};

// Channels j.. and j + 16.. of one block, 4 x kWords of each, still packed.
template <Type kFormat, int kWords>
struct BlockSlice {
  uint32_t low[kWords];
  uint32_t high[kWords];  // q8_0 only; nibbles keep both halves in `low`
  uint32_t scale, minimum;
  uint32_t low_fifths, high_fifths;  // bit 0 is the slice's first channel

  // `block` is an even offset into shared memory. `order` is a byte selector applied to every word, which
  // comes free with the repair of its alignment.
  FATATTN_DEVICE BlockSlice(int block, int first_channel, uint32_t order) {
    scale = load_as<uint16_t>(shared_at(block));
    if constexpr (has_minimum(kFormat)) minimum = load_as<uint16_t>(shared_at(block + 2));
    if constexpr (level_bits(kFormat) == 5) {
      const char* fifths = shared_at(block + fifth_bits_offset(kFormat));
      low_fifths = load_as<uint16_t>(fifths) >> first_channel;
      high_fifths = load_as<uint16_t>(fifths + 2) >> first_channel;
    }
    const int payload = block + payload_offset(kFormat) + first_channel;
    const uint32_t selector = order + (payload & 2) * 0x1111;
    const char* words = shared_at(payload & ~3);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const auto word = [&](int offset) {
        return pick_bytes(load_as<uint32_t>(words + offset), load_as<uint32_t>(words + offset + 4),
                          selector);
      };
      low[i] = word(4 * i);
      if constexpr (kFormat == Type::kQ8_0) high[i] = word(4 * i + 16);
    }
  }
};

// What four bytes of payload hold: [0] pairs bytes 0 and 2, and [1] bytes 1 and 3.
struct Unpacked {
  Pair low[2], high[2];
};

// Unpacks the words of one slice, or of two that are interleaved; each half has its own scale.
template <Type kFormat>
struct BlockUnpacker {
  const Centring<kFormat>& centring;
  Pair scale, minimum;
  uint32_t low_fifths, high_fifths;

  template <int kWords>
  FATATTN_DEVICE BlockUnpacker(const Centring<kFormat>& constants,
                               const BlockSlice<kFormat, kWords>& first,
                               const BlockSlice<kFormat, kWords>& second, int second_fifths_shift)
      : centring(constants), scale(halves(first.scale, second.scale)) {
    if constexpr (has_minimum(kFormat)) {
      minimum = f16_mul(halves(first.minimum, second.minimum), constants.unit);
    }
    if constexpr (level_bits(kFormat) == 5) {
      low_fifths = halves(first.low_fifths, second.low_fifths >> second_fifths_shift);
      high_fifths = halves(first.high_fifths, second.high_fifths >> second_fifths_shift);
    }
  }

  // The two pairs have their fifth bits at `bit` and at `bit + bit_step`.
  FATATTN_DEVICE Unpacked operator()(uint32_t low, uint32_t high, int bit, int bit_step) const {
    Unpacked result;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (kFormat == Type::kQ8_0) {
        const auto level = [&](uint32_t word) {
          return mask_and_flip(word >> (8 * i), 0x00ff00ff, 0x64806480);
        };
        result.low[i] = value(level(low), centring.unit, centring.low_bias);
        result.high[i] = value(level(high), centring.unit, centring.low_bias);
      } else {
        Pair below = mask_and_fill(low >> (8 * i), 0x000f000f, 0x64006400);
        Pair above = mask_and_fill(low >> (8 * i), 0x00f000f0, 0x64006400);
        if constexpr (level_bits(kFormat) == 5) {
          below = mask_and_fill(moved(low_fifths, bit + i * bit_step, 4), 0x00100010, below);
          above = mask_and_fill(moved(high_fifths, bit + i * bit_step, 8), 0x01000100, above);
        }
        result.low[i] = value(below, centring.unit, centring.low_bias);
        result.high[i] = value(above, centring.sixteenth, centring.high_bias);
      }
    }
    return result;
  }

 private:
  static FATATTN_DEVICE Pair halves(uint32_t first, uint32_t second) {
    return pick_bytes(first, second, 0x5410);
  }
  static FATATTN_DEVICE uint32_t moved(uint32_t bits, int from, int to) {
    return from < to ? bits << (to - from) : bits >> (from - to);
  }
  // Centring first is exact; folding it into the scale would lose up to half a level.
  FATATTN_DEVICE Pair value(Pair raw, Pair unit, Pair bias) const {
    const Pair level = f16_fma(raw, unit, bias);
    return has_minimum(kFormat) ? f16_fma(level, scale, minimum) : f16_mul(level, scale);
  }
};

}  // namespace fatattn::kernels
