// Writes tokens into a packed latent cache.
#pragma once

#include "common/latent_pool.h"

namespace fatattn {

// A unit is 16 channels of a token. Each finds its group's scale for itself, from cached rows.
struct PackingProblem {
  Rows x, rope;  // by [0, token]
  LatentPool pool;
  Indices slots;
  int64_t tokens;

  static constexpr int kUnitVec8s = 2, kUnitChannels = kUnitVec8s * kVec8;

  FK_HD int64_t units() const { return tokens * (pool.channels / kUnitChannels); }

  FK_HD void run(int64_t unit) const {
    const int64_t token = unit / (pool.channels / kUnitChannels), slot = slots.at(token);
    const int first = int(unit - token * (pool.channels / kUnitChannels)) * kUnitChannels;
    const PackedFormat packed = packed_format(pool.format);
    const bool is_fp8 = first < packed.fp8_channels;
    const float scale = is_fp8 ? scale_of(token, first & -packed.group, packed.group) : 1;
    if (slot < 0 || slot >= pool.pages * pool.page_size) return;
    const LatentRow row = pool.row(slot / pool.page_size, slot % pool.page_size);

    FK_ROLLED
    for (int channel = first; channel < first + kUnitChannels; channel += kVec8) {
      Vec8 vec8 = read(token, channel);
      if (is_fp8) {
        FK_UNROLL
        for (float& value : vec8.values) value *= 1 / scale;
        store(row.head + channel, encode_vec8<Type::kE4m3>(vec8.values));
      } else {
        store(row.bf16_channels(pool.format) + 2 * (channel - packed.fp8_channels),
              encode_vec8<Type::kBf16>(vec8.values));
      }
    }
    if (first & (packed.group - 1)) return;
    char* scales = row.scales(pool.format);
    if (pool.format == Type::kDsV4) {  // the bf16 channels' unit clears the spare byte
      store_as(scales + first / 64, uint8_t(is_fp8 ? bit_cast<uint32_t>(scale) >> 23 : 0));
    } else if (is_fp8) {
      store_as(scales + first / 128 * 4, scale);
    }
  }

 private:
  FK_HD Vec8 read(int64_t token, int channel) const {
    const bool is_rope = channel >= x.layout.channels;
    const Rows& rows = is_rope ? rope : x;
    const char* row = rows.at<int64_t>(0, token, 0);
    const int index = (channel - (is_rope ? int(x.layout.channels) : 0)) / kVec8;
    if (rows.layout.format == Type::kBf16) return read_vec8<Type::kBf16>(rows.layout, row, index);
    return rows.layout.format == Type::kF16 ? read_vec8<Type::kF16>(rows.layout, row, index)
                                            : read_vec8<Type::kF32>(rows.layout, row, index);
  }

  FK_HD float scale_of(int64_t token, int first, int channels) const {
    float greatest = 0;
    FK_ROLLED
    for (int channel = first; channel < first + channels; channel += kVec8) {
      const Vec8 vec8 = read(token, channel);
      FK_UNROLL
      for (const float value : vec8.values) greatest = fmaxf(greatest, fabsf(value));
    }
    greatest = fminf(greatest, -kLowestFloat);
    const float least = pool.format == Type::kDsMla ? fmaxf(greatest / kLargestE4m3, 1e-4f)
                                                    : fmaxf(greatest, 1e-4f) / kLargestE4m3;
    return bit_cast<float>((bit_cast<uint32_t>(least) + 0x7fffff) & 0x7f800000);
  }

  template <int kBytes>
  FK_HD void store(char* target, const Words<kBytes>& words) const {
    if (pool.is_aligned) return store_as(target, words);
    FK_UNROLL
    for (int i = 0; i < kBytes / 4; ++i) store_as(target + 4 * i, words.word[i]);
  }
};

}  // namespace fatattn
