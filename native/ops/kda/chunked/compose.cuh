// Chains the maps of a sequence's segments, which gives the true state at the end of each.
//
// A block takes 16 state rows of one head, and a warp 16 channels of the result. Each product is
// three of tf32, and so nearly fp32: an error here would repeat in every segment.
#pragma once

#include "ops/kda/chunked/segments.cuh"

namespace fatattn::kernels::kda {

template <int kDim>
class Composer {
 public:
  static constexpr int kThreads = kDim / 16 * kWarpSize;
  // The padding keeps a warp's float2 reads free of bank conflicts.
  using Rows = float[kComposeRows][kDim + 8];

  FK_DEVICE Composer(const KdaParams& params, int head, int first_row)
      : segments_(params.config.segments),
        heads_(params.problem.heads),
        head_(head),
        first_row_(first_row) {}

  // The first segment's end is known.
  FK_DEVICE void run(int first_record, int count, Rows (&states)[2]) const {
    Segment next = fetch(first_record + 1);
    float4 ends[2] = {*end_at(first_record, 0), *end_at(first_record, 1)};
    for (int index = 1; index < count; ++index) {
      Rows& state = states[index % 2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        *reinterpret_cast<float4*>(&state[fragment_row() + 8 * i][channel()]) = ends[i];
      }
      const Segment segment = next;
      if (index + 1 < count) next = fetch(first_record + index + 1);
      __syncthreads();
      apply(segment, state, ends);
      *end_at(first_record + index, 0) = ends[0];
      *end_at(first_record + index, 1) = ends[1];
    }
  }

 private:
  // Column g of tile n is the warp's channel 2g + n, so that a lane's results are neighbours.
  struct Segment {
    float2 map[kDim / 8][2];
    float4 from_zero[2];
  };

  static FK_DEVICE int channel() { return threadIdx.x / kWarpSize * 16 + 4 * fragment_column(); }

  FK_DEVICE float4* end_at(int record, int i) const {
    return reinterpret_cast<float4*>(segments_.end_state(record, head_, heads_) +
                                     (first_row_ + fragment_row() + 8 * i) * kDim + channel());
  }

  FK_DEVICE Segment fetch(int record) const {
    const float* map = segments_.map(record, head_, heads_) + 2 * fragment_column() * kDim +
                       threadIdx.x / kWarpSize * 16 + 2 * fragment_row();
    Segment segment;
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) {
      segment.map[i / 2][i % 2] =
          *reinterpret_cast<const float2*>(map + (i / 2 * 8 + i % 2) * kDim);
    }
    segment.from_zero[0] = *end_at(record, 0);
    segment.from_zero[1] = *end_at(record, 1);
    return segment;
  }

  static FK_DEVICE void apply(const Segment& segment, const Rows& state, float4 (&ends)[2]) {
    Accumulator sums[2][3] = {};
#pragma unroll
    for (int step = 0; step < kDim / 8; ++step) {
      const auto rows = [&](int first) {
        return *reinterpret_cast<const Block*>(
            &state[first + fragment_row()][8 * step + 2 * fragment_column()]);
      };
      const Block top = rows(0), bottom = rows(8);
      const auto& map = segment.map[step];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const Block columns = n ? Block{map[0].y, map[1].y} : Block{map[0].x, map[1].x};
        mma_tf32(sums[n][0], top, bottom, columns);
        mma_tf32(sums[n][1], top, bottom, tf32_remainder(columns));
        mma_tf32(sums[n][2], tf32_remainder(top), tf32_remainder(bottom), columns);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto total = [&](int n, int column) {
        const int at = 2 * i + column;
        return sums[n][1].value[at] + sums[n][2].value[at] + sums[n][0].value[at];
      };
      const float4 added = segment.from_zero[i];
      ends[i] = {total(0, 0) + added.x, total(1, 0) + added.y, total(0, 1) + added.z,
                 total(1, 1) + added.w};
    }
  }

  const Segments& segments_;
  const int heads_, head_, first_row_;
};

}  // namespace fatattn::kernels::kda
