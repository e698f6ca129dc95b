// Reads rows of any format as fp32, and writes them back. Blocks match ggml byte for byte.
#pragma once

#include "common/formats.h"

namespace fatattn {

// Eight neighbouring channels: the unit in which rows are read.
constexpr int kVec8 = 8;
struct Vec8 {
  float values[kVec8];
};

// How the channels of a row are laid out.
struct RowLayout {
  Type format;
  int32_t alignment;  // of every row's address, at most 16; 0 unless channels are adjacent
  int64_t channels;
  int64_t channel_stride;
  uint64_t end;  // the address after the last row, which wide reads must not pass

  FK_HD bool has_aligned_vec8s() const {
    return alignment >= fk::min(16, kVec8 * element_bytes(format));
  }
};

template <int kBytes>
struct alignas(kBytes < 16 ? kBytes : 16) Words {
  uint32_t word[kBytes / 4];
};

template <Type kType>
FK_HD float decode_element(uint32_t bits) {
  if constexpr (kType == Type::kF32) return bit_cast<float>(bits);
  if constexpr (kType == Type::kF16) return from_f16(uint16_t(bits));
  if constexpr (kType == Type::kBf16) return from_bf16(uint16_t(bits));
  return kType == Type::kE4m3 ? from_e4m3(uint8_t(bits)) : from_e5m2(uint8_t(bits));
}

template <Type kType>
FK_HD uint32_t encode_element(float value) {
  if constexpr (kType == Type::kF32) return bit_cast<uint32_t>(value);
  if constexpr (kType == Type::kF16) return to_f16(saturated(value, kLargestF16));
  if constexpr (kType == Type::kBf16) return to_bf16(saturated(value, kLargestBf16));
  return kType == Type::kE4m3 ? to_e4m3(value) : to_e5m2(value);
}

template <Type kType>
FK_HD Vec8 decode_vec8(const Words<kVec8 * element_bytes(kType)>& raw) {
  constexpr int kBits = 8 * element_bytes(kType);
  Vec8 vec8;
  FK_UNROLL
  for (int i = 0; i < kVec8; ++i) {
    vec8.values[i] = decode_element<kType>(raw.word[i * kBits / 32] >> (i * kBits % 32));
  }
  return vec8;
}

template <Type kType>
FK_HD Words<kVec8 * element_bytes(kType)> encode_vec8(const float* values) {
  constexpr int kBytes = element_bytes(kType);
  Words<kVec8 * kBytes> raw{};
  FK_UNROLL
  for (int i = 0; i < kVec8; ++i) {
    raw.word[i * kBytes / 4] |= encode_element<kType>(values[i]) << (i * kBytes % 4 * 8);
  }
  return raw;
}

// Vec8 `index` of a row of blocks, which is only two-byte aligned.
template <Type kType, class Index>
FK_HD Vec8 decode_block_vec8(const char* row, Index index) {
  const char* block = row + (index >> 2) * block_bytes(kType);
  const int part = int(index & 3);
  const float scale = from_f16(load_as<uint16_t>(block));
  const float minimum = has_minimum(kType) ? from_f16(load_as<uint16_t>(block + 2)) : 0.0f;
  const char* payload =
      block + payload_offset(kType) + kVec8 * (kType == Type::kQ8_0 ? part : part & 1);
  const uint32_t fifths =
      level_bits(kType) == 5 ? load_as<uint8_t>(block + fifth_bits_offset(kType) + part) : 0;
  Vec8 vec8;
  FK_UNROLL
  for (int i = 0; i < kVec8; ++i) {
    const uint32_t pair = load_as<uint16_t>(payload + (i & ~1));
    const uint32_t level = kType == Type::kQ8_0 ? ((pair ^ 0x8080) >> (i % 2 * 8)) & 0xff
                                                : ((pair >> (part / 2 * 4) >> (i % 2 * 8)) & 15) |
                                                      (fifths >> i & 1) << 4;
    // Under these bits a small integer reads as 2^23 plus itself, which spares a conversion.
    const float centred = bit_cast<float>(0x4b000000 | level) - (0x1p23f + zero_level(kType));
    vec8.values[i] = has_minimum(kType) ? centred * scale + minimum : centred * scale;
  }
  return vec8;
}

// Vec8 `index` of a row, with zeros past its last channel.
template <Type kType, class Int>
FK_HD Vec8 read_vec8(const RowLayout& layout, const char* row, Int index) {
  const Int first = index * kVec8, channels = Int(layout.channels);
  Vec8 vec8{};
  if (first >= channels) return vec8;
  if constexpr (is_block(kType)) {
    return decode_block_vec8<kType>(row, index);
  } else {
    constexpr int kBytes = element_bytes(kType);
    if (layout.has_aligned_vec8s() && first + kVec8 <= channels) {
      return decode_vec8<kType>(load_as<Words<kVec8 * kBytes>>(row + first * kBytes));
    }
    FK_UNROLL
    for (int i = 0; i < kVec8; ++i) {
      if (first + i >= channels) continue;
      const char* element = row + (first + i) * layout.channel_stride;
      vec8.values[i] = decode_element<kType>(kBytes == 4   ? load_as<uint32_t>(element)
                                             : kBytes == 2 ? load_as<uint16_t>(element)
                                                           : load_as<uint8_t>(element));
    }
    return vec8;
  }
}

FK_HD Vec8 read_vec8(const RowLayout& layout, const char* row, int index) {
  Vec8 vec8;
  with_format(layout.format,
              [&](auto tag) { vec8 = read_vec8<decltype(tag)::value>(layout, row, index); });
  return vec8;
}

template <Type kType>
FK_HD void write_element(char* element, float value) {
  const uint32_t bits = encode_element<kType>(value);
  if constexpr (element_bytes(kType) == 4) store_as(element, bits);
  if constexpr (element_bytes(kType) == 2) store_as(element, uint16_t(bits));
  if constexpr (element_bytes(kType) == 1) store_as(element, uint8_t(bits));
}

// Writes the channels of vec8 `index` that the row has, rounded to nearest and saturated.
template <Type kType>
FK_HD void write_vec8(const RowLayout& layout, char* row, int64_t index, const float* values) {
  constexpr int kBytes = element_bytes(kType);
  const int64_t first = index * kVec8;
  if (layout.has_aligned_vec8s() && first + kVec8 <= layout.channels) {
    return store_as(row + first * kBytes, encode_vec8<kType>(values));
  }
  FK_UNROLL
  for (int i = 0; i < kVec8; ++i) {
    if (first + i >= layout.channels) continue;
    write_element<kType>(row + (first + i) * layout.channel_stride, values[i]);
  }
}

// The one of larger magnitude, or the earlier if they tie. A NaN wins.
FK_HD float more_extreme(float earlier, float later) {
  return fabsf(later) > fabsf(earlier) || later != later ? later : earlier;
}

// Every rounding here is ggml's reference quantizer's, in its order.
template <Type kType>
struct BlockScale {
  static constexpr int kTopLevel = (1 << level_bits(kType)) - 1;

  float scale, inverse, lowest;

  // Only formats with a minimum need the range.
  FK_HD BlockScale(float extreme, float least, float greatest) : lowest(least) {
    scale = kType == Type::kQ8_0 ? fabsf(extreme) / 127
            : has_minimum(kType) ? (greatest - least) / kTopLevel
                                 : extreme / -zero_level(kType);
    if (extreme != extreme) scale = extreme;  // a NaN must not vanish into a level
    inverse = scale == 0 ? 0 : 1 / scale;
  }

  FK_HD uint32_t level(float value) const {
    const float x = rounded_product(has_minimum(kType) ? value - lowest : value, inverse);
    const float found = kType == Type::kQ8_0 ? roundf(x) : x + (zero_level(kType) + 0.5f);
    const int whole = fabsf(found) <= 256 ? int(found) : 0;
    return kType == Type::kQ8_0 ? whole & 0xff : fk::clamp(whole, 0, int{kTopLevel});
  }
};

template <Type kType>
FK_HD void write_block(char* block, const float (&values)[kBlockChannels]) {
  float lowest = values[0], highest = values[0], extreme = values[0];
  FK_UNROLL
  for (int i = 1; i < kBlockChannels; ++i) {
    const float x = values[i];
    if (x < lowest) lowest = x;
    if (x > highest) highest = x;
    extreme = more_extreme(extreme, x);
  }
  const BlockScale<kType> scale(extreme, lowest, highest);
  uint32_t levels[kBlockChannels];
  FK_UNROLL
  for (int i = 0; i < kBlockChannels; ++i) levels[i] = scale.level(values[i]);

  store_as(block, to_f16(scale.scale));
  if constexpr (has_minimum(kType)) store_as(block + 2, to_f16(lowest));
  if constexpr (level_bits(kType) == 5) {
    uint32_t fifths = 0;
    FK_UNROLL
    for (int i = 0; i < kBlockChannels; ++i) fifths |= (levels[i] >> 4) << i;
    store_as(block + fifth_bits_offset(kType), uint16_t(fifths));
    store_as(block + fifth_bits_offset(kType) + 2, uint16_t(fifths >> 16));
  }
  const auto byte = [&](int j) {
    return kType == Type::kQ8_0 ? levels[j] : (levels[j] & 15) | (levels[j % 16 + 16] & 15) << 4;
  };
  FK_UNROLL
  for (int j = 0; j < block_bytes(kType) - payload_offset(kType); j += 2) {
    store_as(block + payload_offset(kType) + j, uint16_t(byte(j) | byte(j + 1) << 8));
  }
}

}  // namespace fatattn
