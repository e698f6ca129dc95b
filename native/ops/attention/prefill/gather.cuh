// Brings a tile of K or V into shared memory row by row, from any pages and in any narrow format.
//
// A key that must not be used is replaced by the nearest one that may, so nothing is left unwritten
// and no NaN comes in. Channels past the head size are left as they were.
#pragma once

#include "fatkernels/ptx/tile.cuh"
#include "ops/attention/prefill/convert.cuh"
#include "ops/attention/prefill/params.h"

namespace fatattn::kernels::prefill {

FK_DEVICE int32_t nearest_usable(const PrefillWork& work, int32_t key) {
  return fk::clamp(key, work.keys.begin, work.keys.end - 1);
}

FK_DEVICE int32_t page_of(const PrefillParams& params, const PrefillWork& work, int32_t key) {
  const uint32_t page =
      params.problem.page_table.low_word(params.config.page_size.quotient(key), work.request.index);
  return fk::min(page, uint32_t(params.problem.pages - 1));
}

// `warps` warps take part, and at least kFewestWarps. Copies are left uncommitted.
template <int kKeys, int kDim, bool kIsBf16, int kFewestWarps>
struct Gather {
  const PrefillParams& params;
  const PrefillWork& work;
  const Rows& cache;
  int first_channel;
  int warp, warps;

  FK_DEVICE void into(SharedTile<kKeys> tile, int index) const {
    constexpr Type kWorking = kIsBf16 ? Type::kBf16 : Type::kF16;
    if (!FK_RARELY(cache.layout.format != kWorking)) return copy(tile, index * kKeys);
    with_format(cache.layout.format, [&](auto tag) {
      constexpr Type kFormat = decltype(tag)::value;
      if constexpr (kFormat != Type::kF32 && kFormat != kWorking)
        convert<kFormat>(tile, index * kKeys);
    });
  }

 private:
  FK_DEVICE int channels() const {
    return fk::min(int(cache.layout.channels) - first_channel, kDim);
  }

  FK_DEVICE const char* row_of(int32_t key) const {
    key = nearest_usable(work, key);
    if (!params.problem.page_table)
      return cache.at(work.request.index, work.request.first_key + key, work.kv_head);
    return cache.at(page_of(params, work, key), params.config.page_size.remainder(key),
                    work.kv_head);
  }

  // In each pass a warp copies four rows. One lane finds each row, for eight passes at a time.
  FK_DEVICE void copy(SharedTile<kKeys> tile, int first_key) const {
    constexpr int kMostPasses = ceil_div(kKeys, 4 * kFewestWarps);
    const int lane = fresh_lane_id(), count = channels() - kVec8 * (lane % 8);
    const auto first_row = [&](int pass) { return 4 * (warp + pass * warps); };
    uint64_t found;
#pragma unroll
    for (int pass = 0; pass < kMostPasses; ++pass) {
      if (pass % 8 == 0) {
        found =
            reinterpret_cast<uint64_t>(row_of(first_key + first_row(pass + lane / 4) + lane % 4)) +
            2 * first_channel;
      }
      const uint64_t source = __shfl_sync(kAllLanes, found, pass % 8 * 4 + lane / 8);
      const int row = first_row(pass) + lane / 8;
#pragma unroll
      for (int slab = 0; slab < kDim / kSlabChannels; ++slab) {
        copy_if<uint4>(
            row < kKeys && slab * kSlabChannels < count, tile.at(row, lane % 8, slab),
            reinterpret_cast<const char*>(source) + 16 * (lane % 8) + slab * kSlabRowBytes);
      }
    }
  }

  // The same row of the tile that comes next, into L1, where few warps must cover the latency.
  // Two lanes take a sector each in turn.
  template <Type kFormat>
  FK_DEVICE void prefetch(const char* row, int lane) const {
    const int first = int(row_bytes(kFormat, first_channel)),
              last = first + int(row_bytes(kFormat, channels())) - 1;
#pragma unroll
    for (int at = 0; at < row_bytes(kFormat, kDim) + 31; at += 64) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(row + fk::min(first + at + 32 * lane, last)));
    }
  }

  // In each pass a warp converts sixteen rows, two lanes to a row and two slabs at a time.
  template <Type kFormat>
  FK_DEVICE void convert(SharedTile<kKeys> tile, int first_key) const {
    constexpr int kBatch = kDim > kSlabChannels && element_bytes(kFormat) == 1 ? 2 : 1;
    const int lane = fresh_lane_id(), own = lane % 2 * kBlockChannels;
#pragma unroll 1
    for (int first_row = 16 * warp; first_row < kKeys; first_row += 16 * warps) {
      const int row = first_row + lane / 2;
      const char* source = row_of(first_key + row);
      if (kFewestWarps < 4) prefetch<kFormat>(row_of(first_key - kKeys + row), lane % 2);
#pragma unroll 1
      for (int first = 0; first < channels(); first += kBatch * kSlabChannels) {
        RawChannels<kFormat, kIsBf16> raw[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int channel = first + i * kSlabChannels + own, count = channels() - channel;
          raw[i].load(source, first_channel + (count > 0 ? channel : 0), count);
        }
#pragma unroll
        for (int i = 0; i < 4 * kBatch; ++i) {
          const int channel = first + i / 4 * kSlabChannels + own + i % 4 * kVec8;
          store_shared_if(channel < channels(),
                          tile.at(row, lane % 2 * 4 + i % 4, first / kSlabChannels + i / 4),
                          raw[i / 4].vec8(i % 4));
        }
      }
    }
  }
};

}  // namespace fatattn::kernels::prefill
