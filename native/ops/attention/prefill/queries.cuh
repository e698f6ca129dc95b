// A warp brings its own rows' queries into shared memory, in the working type.
#pragma once

#include "common/raw_vec8.cuh"
#include "fatkernels/ptx/tile.cuh"
#include "ops/attention/prefill/params.h"

namespace fatattn::kernels::prefill {

using namespace fk::ptx;

FK_DEVICE uint64_t row_address(const PrefillParams& params, const PrefillWork& work,
                               const Rows& rows, int row) {
  const QueryHead own = work.row(params.config, row);
  return reinterpret_cast<uint64_t>(
      rows.at(work.request.index, work.request.first_query + own.query, own.head));
}

// The item's kRows rows from `first_row` go to the first rows of `tile`, unless they must be
// converted. Copies are left uncommitted.
template <int kRows, int kDim, int kTileRows>
FK_DEVICE void copy_queries(const PrefillParams& params, const PrefillWork& work, int first_row,
                            int first_channel, SharedTile<kTileRows> tile) {
  const Rows& q = params.problem.q;
  const int lane = fresh_lane_id();
  const uint64_t found = row_address(params, work, q, first_row + lane);
  if (FK_RARELY(!params.config.copies_queries)) {
    if (q.layout.alignment)
      prefetch_to_l2(reinterpret_cast<const char*>(found),
                     params.problem.dim() * int(q.layout.channel_stride));
    return;
  }
  const int own = first_channel + kVec8 * (lane % 8);
#pragma unroll
  for (int first = 0; first < kRows; first += 4) {
    const int row = first + lane / 8;
    const char* from = reinterpret_cast<const char*>(__shfl_sync(kAllLanes, found, row)) + 2 * own;
#pragma unroll
    for (int slab = 0; slab < slabs_for(kDim); ++slab) {
      copy_if<uint4>(slab * kSlabChannels + own < params.problem.dim(),
                     tile.at(row, lane % 8, slab), from + slab * kSlabRowBytes);
    }
  }
}

// The same rows, converted. A query keeps its range in fp16 by a power of two, whose inverse goes
// to `factors`. That depends on all of its kParts runs of kDim channels; the last of them read is
// `part`.
template <int kRows, int kDim, int kParts, bool kIsBf16, int kTileRows>
FK_DEVICE void convert_queries(const PrefillParams& params, const PrefillWork& work, int first_row,
                               int part, SharedTile<kTileRows> tile, float* factors) {
  constexpr int kSlabs = slabs_for(kDim);
  const RowLayout& layout = params.problem.q.layout;
  const int lane = fresh_lane_id();
  const uint64_t found = row_address(params, work, params.problem.q, first_row + lane);
  float top = 0;
#pragma unroll 1
  for (int step = 0; step < kRows / 4 * kParts; ++step) {
    const int row = step / kParts * 4 + lane / 8;
    const int first = (part + step + 1) % kParts * kDim + kVec8 * (lane % 8);
    const auto is_real = [&](int slab) { return first + slab * kSlabChannels < layout.channels; };
    const char* source = reinterpret_cast<const char*>(__shfl_sync(kAllLanes, found, row));
    RawVec8 raw[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      raw[slab] = {layout, source, is_real(slab) ? first / kVec8 + 8 * slab : 0};
    Vec8 values[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      values[slab] = raw[slab].decoded();
#pragma unroll
      for (const float x : values[slab].values) top = fmaxf(top, fabsf(x));
    }
    if ((step + 1) % kParts) continue;
    const int shift = kIsBf16 || layout.format == Type::kF16 ? 0 : fp16_shift(lanes_max<1, 8>(top));
    top = 0;
    if (lane % 8 == 0) factors[row] = power_of_two(-shift);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const float* x = values[slab].values;
      Words<16> vec8;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        vec8.word[i] =
            pack<kIsBf16>(x[2 * i] * power_of_two(shift), x[2 * i + 1] * power_of_two(shift));
      store_shared_if(is_real(slab), tile.at(row, lane % 8, slab), vec8);
    }
  }
  __syncwarp();
}

// The way back, for 32 rows of results that lie where their queries did.
template <int kDim, int kTileRows>
FK_DEVICE void write_staged_rows(const PrefillParams& params, const PrefillWork& work,
                                 int first_row, SharedTile<kTileRows> tile) {
  const int lane = fresh_lane_id(), rows = work.rows - first_row;
  const uint64_t found = row_address(params, work, params.problem.out, first_row + lane);
#pragma unroll 2
  for (int first = 0; first < kWarpSize; first += 4) {
    const int row = first + lane / 8;
    char* target = reinterpret_cast<char*>(__shfl_sync(kAllLanes, found, row)) + 16 * (lane % 8);
#pragma unroll
    for (int slab = 0; slab < slabs_for(kDim); ++slab) {
      store_if(row < rows && slab * kSlabChannels + kVec8 * (lane % 8) < params.problem.value_dim(),
               target + slab * kSlabRowBytes, load_as<uint4>(tile.at(row, lane % 8, slab)));
    }
  }
}

}  // namespace fatattn::kernels::prefill
