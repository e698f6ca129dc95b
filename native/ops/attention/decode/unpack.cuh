// Turns ggml blocks into pairs of fp16, in registers, ready for the tensor cores.
#pragma once

#include "common/fp8.cuh"
#include "ops/attention/common/block_unpacker.cuh"

namespace fatattn::kernels {

using namespace fk::ptx;

// The aligned words around an even offset in shared memory, and the selector step that reaches it.
struct UnalignedWords {
  const char* words;
  uint32_t skew;

  FK_DEVICE explicit UnalignedWords(int offset)
      : words(shared_at(offset & ~3)), skew((offset & 2) * 0x1111) {}

  // `selector` picks among the four bytes that lie `distance`, a multiple of four, further on.
  FK_DEVICE uint32_t pick(int distance, uint32_t selector) const {
    return pick_bytes(load_as<uint32_t>(words + distance), load_as<uint32_t>(words + distance + 4),
                      selector + skew);
  }
};

// Two bytes, each twice, that lie an even constant past a multiple of four.
FK_DEVICE uint32_t doubled_pair(int aligned, int distance) {
  return pick_bytes(load_as<uint32_t>(shared_at(aligned + (distance & ~3))), 0,
                    distance % 4 ? 0x3322 : 0x1100);
}

// ---- Keys ----
// A level under an exponent of zero is a subnormal fp16, so one mask unpacks two of them.

constexpr float kLevel = 0x1p-24f;

// High nibbles are left in place, at 16 times their size; the queries make up for it.
FK_HD constexpr int high_half_bits(Type format) {
  return is_block(format) && format != Type::kQ8_0 ? 4 : 0;
}

// Channels 4t..4t + 3 of one block of a key, and those 16 further on.
template <Type kFormat, bool kIsRowAligned>
struct BlockLevels {
  Pair low[2], high[2];
  float scale;

  FK_DEVICE BlockLevels(int row, int block, int t) {
    const int start = block * block_bytes(kFormat), payload = start + payload_offset(kFormat);
    scale = from_f16(load_as<uint16_t>(shared_at(row + start)));
    // Only the last two bits of `payload` vary the alignment, so blocks share their arithmetic.
    const UnalignedWords words(row + 4 * t + payload % 4);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t selector = i ? 0x3322 : 0x1100;
      const uint32_t bytes = kIsRowAligned ? doubled_pair(row + 4 * t, payload + 2 * i)
                                           : words.pick(payload & ~3, selector);
      if constexpr (kFormat == Type::kQ8_0) {
        low[i] = mask_and_flip(bytes, 0x00ff00ff, 0x00800080);
        const uint32_t later = kIsRowAligned ? doubled_pair(row + 4 * t, payload + 16 + 2 * i)
                                             : words.pick((payload & ~3) + 16, selector);
        high[i] = mask_and_flip(later, 0x00ff00ff, 0x00800080);
      } else {
        low[i] = bytes & 0x000f000f;
        high[i] = bytes & 0x00f000f0;
      }
      if constexpr (level_bits(kFormat) == 5) {
        // The product puts bits 2i and 2i + 1 of four at the same place in the two halves.
        const auto spread = [&](int half, int to) {
          const char* fifths = shared_at(row + start + fifth_bits_offset(kFormat) + 2 * half);
          return (load_as<uint16_t>(fifths) >> 4 * t & 15) * (0x8001u << (to - 2 * i));
        };
        low[i] = mask_and_fill(spread(0, 4), 0x00100010, low[i]);
        high[i] = mask_and_fill(spread(1, 8), 0x01000100, high[i]);
      }
    }
  }
};

// ---- Values ----
// A value's scale varies along the sum over keys, so it is multiplied in before the tensor cores.

// Channels j.. and j + 16.. of one block, 4 x kWords of each, still packed.
template <Type kFormat, int kWords, bool kIsRowAligned>
struct BlockSlice : BlockHead {
  uint32_t low[kWords];
  uint32_t high[kWords];  // q8_0 only; nibbles keep both halves in `low`

  FK_DEVICE BlockSlice(int block, int first_channel) {
    scale = load_as<uint16_t>(shared_at(block));
    if constexpr (has_minimum(kFormat)) minimum = load_as<uint16_t>(shared_at(block + 2));
    if constexpr (level_bits(kFormat) == 5) {
      const char* fifths = shared_at(block + fifth_bits_offset(kFormat));
      low_fifths = load_as<uint16_t>(fifths) >> first_channel;
      high_fifths = load_as<uint16_t>(fifths + 2) >> first_channel;
    }
    const UnalignedWords words(block + payload_offset(kFormat) + first_channel);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      low[i] = kIsRowAligned && block_bytes(kFormat) % 4 == 0
                   ? load_as<uint32_t>(words.words + 4 * i)
                   : words.pick(4 * i, 0x3210);
      if constexpr (kFormat == Type::kQ8_0) high[i] = words.pick(4 * i + 16, 0x3210);
    }
  }
};

}  // namespace fatattn::kernels
