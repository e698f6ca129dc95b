// A warp brings its own rows' queries into shared memory, in the working type.
#pragma once

#include "fatkernels/ptx/tile.cuh"
#include "ops/attention/common/query.cuh"
#include "ops/attention/prefill/params.h"

namespace fatattn::kernels::prefill {

using namespace fk::ptx;

FK_DEVICE uint64_t row_address(const PrefillParams& params, const PrefillWork& work,
                               const Rows& rows, int row) {
  const QueryHead own = work.row(params.config, row);
  return reinterpret_cast<uint64_t>(
      rows.at(work.request.index, work.request.first_query + own.query, own.head));
}

// An fp32 query keeps its range in fp16 by a power of two, whose inverse goes to `factor`.
template <bool kIsBf16, int kTileRows>
FK_DEVICE void convert_query(const Rows& q, const char* source, SharedTile<kTileRows> tile, int row,
                             float& factor) {
  const int dim = int(q.layout.channels), own = lane_id() % 8;
  const auto read = [&](int slab) {
    return RawQuery(q.layout, source, fk::min(8 * slab + own, dim / kVec8 - 1)).decoded();
  };
  int shift = 0;
  if (!kIsBf16 && q.layout.format == Type::kF32) {
    float top = 0;
#pragma unroll 1
    for (int slab = 0; slab * kSlabChannels < dim; ++slab) {
      for (const float x : read(slab).values) top = fmaxf(top, fabsf(x));
    }
    shift = fp16_shift(lanes_max<1, 8>(top));
  }
  if (own == 0) factor = power_of_two(-shift);
#pragma unroll 1
  for (int slab = 0; slab * kSlabChannels < dim; ++slab) {
    const auto [x] = read(slab);
    Words<16> vec8;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      vec8.word[i] =
          pack<kIsBf16>(x[2 * i] * power_of_two(shift), x[2 * i + 1] * power_of_two(shift));
    store_shared_if(kVec8 * (8 * slab + own) < dim, tile.at(row, own, slab), vec8);
  }
}

// The item's kRows rows from `first_row` go to the first rows of `tile`. Copies are left
// uncommitted.
template <int kRows, int kDim, bool kIsBf16, int kTileRows>
FK_DEVICE void stage_queries(const PrefillParams& params, const PrefillWork& work, int first_row,
                             SharedTile<kTileRows> tile, float* factors) {
  const Rows& q = params.problem.q;
  const int lane = fresh_lane_id();
  const uint64_t found = row_address(params, work, q, first_row + lane);
  const auto source = [&](int row) {
    return reinterpret_cast<const char*>(__shfl_sync(kAllLanes, found, row));
  };
  if (FK_RARELY(!params.config.copies_queries)) {
    if (q.layout.alignment)
      prefetch_to_l2(reinterpret_cast<const char*>(found),
                     params.problem.dim() * int(q.layout.channel_stride));
#pragma unroll 1
    for (int first = 0; first < kRows; first += 4) {
      const int row = first + lane / 8;
      convert_query<kIsBf16>(q, source(row), tile, row, factors[row]);
    }
    return;
  }
#pragma unroll
  for (int first = 0; first < kRows; first += 4) {
    const int row = first + lane / 8;
    const char* from = source(row) + 16 * (lane % 8);
#pragma unroll
    for (int slab = 0; slab < kDim / kSlabChannels; ++slab) {
      copy_if<uint4>(slab * kSlabChannels + kVec8 * (lane % 8) < params.problem.dim(),
                     tile.at(row, lane % 8, slab), from + slab * kSlabRowBytes);
    }
  }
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
    for (int slab = 0; slab < kDim / kSlabChannels; ++slab) {
      store_if(row < rows && slab * kSlabChannels + kVec8 * (lane % 8) < params.problem.value_dim(),
               target + slab * kSlabRowBytes, load_as<uint4>(tile.at(row, lane % 8, slab)));
    }
  }
}

}  // namespace fatattn::kernels::prefill
