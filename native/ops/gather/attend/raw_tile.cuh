// A tile of keys in shared memory, as they are stored, and how tensor cores take e4m3 from there.
#pragma once

#include "common/fp8.cuh"
#include "fatkernels/ptx/mma.cuh"
#include "ops/gather/attend/params.h"

namespace fatattn::kernels::gather {

template <Type kFormat>
struct RawTile {
  static constexpr int kPitch = gather_pitch(kFormat);
  static constexpr int kScales = kFormat == Type::kDsMla ? kLatentDim : tail_offset(kFormat);

  const char* data;

  static FK_DEVICE int offset(int key, int byte) { return key * kPitch + (byte ^ (key & 4) * 4); }
  FK_DEVICE const char* at(int key, int byte) const { return data + offset(key, byte); }

  // Of eight keys and the next eight at a sector's first half, and then of both at its second.
  FK_DEVICE const char* matrix_row(int first_key, int byte, int half = lane_id() / 16) const {
    return at(lane_id() % 16, 16 * half) + first_key * kPitch + byte;
  }

  // Eight lanes copy a key, whose head is null if it is skipped. `place` is this lane's first.
  static FK_DEVICE void copy(uint32_t place, char* head, char* tail, bool has_rope,
                             uint64_t policy) {
    const int byte = threadIdx.x % 8 * 16;
    const char* first = stepped(head, byte, 1);  // opaque, so that lines are constant offsets
#pragma unroll
    for (int line = 0; line < head_bytes(kFormat); line += 128) {
      gather_if<16>(line + 128 <= head_bytes(kFormat) || line + byte < head_bytes(kFormat), head,
                    place + line, first + line, policy);
    }
    gather_if<fk::min(tail_bytes(kFormat), 16)>(
        (is_packed(kFormat) || has_rope) && byte < tail_bytes(kFormat), head,
        place + tail_offset(kFormat),
        kFormat == Type::kDsMla ? first + head_bytes(kFormat) : tail + byte, policy);
  }
};

// Transposed by ldmatrix, a word has two channels of two keys.
struct ChannelPairs {
  Pair even, odd;

  FK_DEVICE explicit ChannelPairs(uint32_t word) {
    if constexpr (kArch >= 89) {
      word = pick_bytes(word, 0, 0x3120);
      even = unpack_fp8<Type::kE4m3, 0, 1>(word);
      odd = unpack_fp8<Type::kE4m3, 2, 3>(word);
    } else {
      even = unpack_fp8<Type::kE4m3, 0, 2>(word);
      odd = unpack_fp8<Type::kE4m3, 1, 3>(word);
    }
  }
};

// All scales of a key in a packed format.
template <Type kFormat>
struct KeyScales {
  static constexpr bool kAreBytes = kFormat == Type::kDsV4;
  static constexpr int kGroups = kAreBytes ? 7 : 4;

  Words<kAreBytes ? 8 : 16> stored;

  KeyScales() = default;
  FK_DEVICE explicit KeyScales(const char* first) : stored(load_as<decltype(stored)>(first)) {}

  FK_DEVICE float operator[](int group) const {
    return __uint_as_float(kAreBytes ? (stored.word[group / 4] >> group % 4 * 8 & 0xff) << 23
                                     : stored.word[group]);
  }

  // Of a group that is not known at compile time.
  static FK_DEVICE float read(RawTile<kFormat> tile, int key, int group) {
    const char* first = tile.at(key, tile.kScales);
    return kAreBytes ? __uint_as_float(load_as<uint8_t>(first + group) << 23)
                     : load_as<float>(first + 4 * group);
  }

  FK_DEVICE float greatest() const {
    uint32_t highest = 0;  // in the top byte
    float magnitude = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (kAreBytes) highest = fk::max(highest, stored.word[group / 4] << (24 - group % 4 * 8));
      if (!kAreBytes) magnitude = fmaxf(magnitude, fabsf((*this)[group]));
    }
    return kAreBytes ? __uint_as_float(highest >> 24 << 23) : magnitude;
  }
};

}  // namespace fatattn::kernels::gather
