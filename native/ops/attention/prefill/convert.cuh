// Reads 32 channels of a cache row in any narrow format, and gives them in the working type.
#pragma once

#include "common/codec.h"
#include "common/fp8.cuh"

namespace fatattn::kernels::prefill {

using namespace fk::ptx;

// Converted values are this many times too small. A block made from fp16 can round up past it.
template <bool kIsBf16>
FK_DEVICE float headroom(Type format) {
  return !kIsBf16 && is_block(format) ? 2 : 1;
}

// Loading and converting are apart, so that several loads can be on their way.
template <Type kFormat, bool kIsBf16, bool kIsBlock = is_block(kFormat)>
class RawChannels {
 public:
  // Of `count` channels from `first`, a multiple of 8. Those past them repeat the first.
  FK_DEVICE void load(const char* row, int first, int count) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const char* from =
          row + (first + (kVec8 * i < count ? kVec8 * i : 0)) * element_bytes(kFormat);
      vec8s_[i] = __ldca(reinterpret_cast<const Raw*>(from));
    }
  }

  FK_DEVICE Words<16> vec8(int index) const {
    const auto raw = bit_cast<Words<sizeof(Raw)>>(vec8s_[index]);
    if constexpr (is_fp8(kFormat)) {
      return {{from<false>(unpack_fp8<kFormat, 0, 1>(raw.word[0])),
               from<false>(unpack_fp8<kFormat, 2, 3>(raw.word[0])),
               from<false>(unpack_fp8<kFormat, 0, 1>(raw.word[1])),
               from<false>(unpack_fp8<kFormat, 2, 3>(raw.word[1]))}};
    } else {
      return {{from<!kIsBf16>(raw.word[0]), from<!kIsBf16>(raw.word[1]),
               from<!kIsBf16>(raw.word[2]), from<!kIsBf16>(raw.word[3])}};
    }
  }

 private:
  using Raw = std::conditional_t<is_fp8(kFormat), uint2, uint4>;

  template <bool kFromBf16>
  static FK_DEVICE Pair from(Pair pair) {
    const float2 values = unpack<kFromBf16>(pair);
    return kFromBf16 == kIsBf16 ? pair : pack<kIsBf16>(values.x, values.y);
  }

  Raw vec8s_[4];
};

template <Type kFormat, bool kIsBf16>
class RawChannels<kFormat, kIsBf16, true> {
 public:
  // A block is only two-byte aligned. What follows its scale is read as the aligned words that lie
  // inside the block, and its last two bytes.
  FK_DEVICE void load(const char* row, int first, int) {
    const char* block = row + first / kBlockChannels * kBytes;
    const int skew = int(reinterpret_cast<uintptr_t>(block) + kHeadBytes) & 2;
    selector_ = 0x3210 + 0x1111 * skew;
    const auto half = [&](int offset) {
      return __ldca(reinterpret_cast<const uint16_t*>(block + offset));
    };
    scale_ = half(0);
    if (has_minimum(kFormat)) minimum_ = half(2);
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      words_[i] = __ldca(reinterpret_cast<const uint32_t*>(block + kHeadBytes - skew) + i);
    words_[kWords] = half(kBytes - 2);
  }

  FK_DEVICE Words<16> vec8(int index) const {
    // Under these bits a level reads as kBase plus itself, and the offset is still exact.
    constexpr bool kIsByte = kFormat == Type::kQ8_0;
    constexpr float kBase = kIsByte ? 32768 : 128;
    const float scale = from_f16(scale_) * (1 / headroom<kIsBf16>(kFormat));
    const float offset =
        (has_minimum(kFormat) ? from_f16(minimum_) * (1 / headroom<kIsBf16>(kFormat)) : 0) -
        (kBase + zero_level(kFormat)) * scale;
    Words<16> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t four = levels(2 * index + i / 2);
      const auto value = [&](int byte) {
        const uint32_t bits = pick_bytes(four, bit_cast<uint32_t>(kBase),
                                         kIsByte ? 0x7604 | byte << 4 : 0x7044 | byte << 8);
        return fmaf(__uint_as_float(bits), scale, offset);
      };
      result.word[i] = pack<kIsBf16>(value(i % 2 * 2), value(i % 2 * 2 + 1));
    }
    return result;
  }

 private:
  static constexpr int kBytes = block_bytes(kFormat), kHeadBytes = fifth_bits_offset(kFormat);
  static constexpr int kWords = (kBytes - kHeadBytes) / 4;

  FK_DEVICE uint32_t word(int i) const { return __byte_perm(words_[i], words_[i + 1], selector_); }

  // A byte for each of the four channels from 4 * quad.
  FK_DEVICE uint32_t levels(int quad) const {
    if constexpr (kFormat == Type::kQ8_0) return word(quad) ^ 0x80808080;
    constexpr bool kHasFifths = level_bits(kFormat) == 5;
    const uint32_t nibbles = word(kHasFifths + quad % 4) >> (quad / 4 * 4) & 0x0f0f0f0f;
    if constexpr (!kHasFifths) return nibbles;
    return nibbles | ((word(0) >> (4 * quad) & 15) * 0x02040810 & 0x10101010);
  }

  uint16_t scale_, minimum_;
  uint32_t words_[kWords + 1];
  uint32_t selector_;
};

}  // namespace fatattn::kernels::prefill
