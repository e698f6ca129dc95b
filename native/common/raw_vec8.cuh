// Eight float channels, as they were loaded: converting them would mean waiting for the load.
#pragma once

#include "common/codec.h"
#include "common/views.h"
#include "fatkernels/ptx/copy.cuh"

namespace fatattn::kernels {

struct RawVec8 {
  Type type;
  Words<4 * kVec8> bits{};  // 16-bit types use the first half

  RawVec8() = default;

  // All zeros, if `row` is null.
  FK_DEVICE RawVec8(const RowLayout& layout, const char* row, int vec8) : type(layout.format) {
    if (!row) return;
    if (FK_RARELY(!layout.has_aligned_vec8s())) {
#pragma unroll
      for (int i = 0; i < kVec8; ++i) {
        const char* element = row + offset_of(vec8 * kVec8 + i, layout.channel_stride);
        if (type == Type::kF32) bits.word[i] = load_as<uint32_t>(element);
        if (type != Type::kF32) bits.word[i / 2] |= load_as<uint16_t>(element) << (i % 2 * 16);
      }
      return;
    }
    const char* first = row + vec8 * (type == Type::kF32 ? 32 : 16);
    const auto low = load_as<Words<16>>(first);
    const auto high = type == Type::kF32 ? load_as<Words<16>>(first + 16) : Words<16>{};
    const Words<16> both[] = {low, high};
    bits = bit_cast<Words<32>>(both);
  }

  // The same from a row whose vec8s are aligned, with no branch.
  static FK_DEVICE RawVec8 aligned_if(bool is_wanted, Type type, const char* row, int vec8) {
    const char* first = row + vec8 * (type == Type::kF32 ? 32 : 16);
    const Words<16> both[] = {
        ptx::load_chunk_if<Words<16>>(is_wanted, first),
        ptx::load_chunk_if<Words<16>>(is_wanted && type == Type::kF32, first + 16)};
    RawVec8 raw;
    raw.type = type;
    raw.bits = bit_cast<Words<32>>(both);
    return raw;
  }

  FK_DEVICE Vec8 decoded() const {
    const Words<16> low{{bits.word[0], bits.word[1], bits.word[2], bits.word[3]}};
    if (type == Type::kF32) return decode_vec8<Type::kF32>(bits);
    return type == Type::kF16 ? decode_vec8<Type::kF16>(low) : decode_vec8<Type::kBf16>(low);
  }
};

}  // namespace fatattn::kernels
