// Writes 16 rows of sums from accumulators, as results or as partial records.
#pragma once

#include "fatkernels/ptx/tile.cuh"
#include "ops/attention/common/split.h"

namespace fatattn::kernels {

using namespace fk::ptx;

// Neighbouring lanes trade their pairs of two vec8s, so that each has four channels and a quad
// fills a sector.
FK_DEVICE Words<8> traded(bool is_odd, Pair low, Pair high) {
  const Pair taken = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
  return {{is_odd ? taken : low, is_odd ? high : taken}};
}
FK_DEVICE int traded_channel(int column) { return 8 * (column % 2) + 4 * (column / 2); }

// The whole warp calls these. A lane has rows g and g + 8, which are numbered 0 and 1 here.
template <bool kIsBf16>
class OutputRows {
 public:
  FK_DEVICE OutputRows(const AttentionProblem& problem, int first_channel, const bool (&is_real)[2],
                       float factor)
      : first_channel_(first_channel) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      channels_[row] = is_real[row] ? problem.value_dim() - first_channel : 0;
      factor_[row] = factor;
    }
  }

  // Also writes the LSE.
  FK_DEVICE void aim_at_result(const AttentionProblem& problem, int row, SoftmaxState state,
                               const RowTarget& target) {
    const RowLayout& layout = problem.out.layout;
    const auto [factor, lse] = target.finish(state);
    store_if(leads(row) && problem.lse.data, target.lse, bit_cast<Words<4>>(lse));
    factor_[row] *= factor;
    start_[row] = target.out + offset_of(first_channel_, layout.channel_stride);
    form_ = layout.format == Type::kF32 ? (layout.alignment < 16 ? kScattered : kFloats)
            : layout.alignment < 8      ? kScattered
                                        : kPairs;
  }

  FK_DEVICE void aim_at_record(const KeySplit& split, int row, SoftmaxState state, float* record) {
    store_if(leads(row), reinterpret_cast<char*>(record + split.state_offset()),
             bit_cast<Words<8>>(state));
    start_[row] = reinterpret_cast<char*>(record + first_channel_);
    form_ = kFloats;
  }

  // The same rows, from a later channel.
  FK_DEVICE OutputRows from_channel(const AttentionProblem& problem, int channel) const {
    OutputRows rest = *this;
    rest.form_ = Form(uniform(form_));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      rest.start_[row] +=
          offset_of(channel, form_ == kFloats ? 4 : problem.out.layout.channel_stride);
      rest.channels_[row] -= channel;
    }
    return rest;
  }

  template <int kTiles>
  FK_DEVICE void write(const AttentionProblem& problem, const Accumulator (&sums)[kTiles],
                       bool is_bf16 = kIsBf16) const {
    if (!FK_RARELY(form_ != kPairs)) {
      write_pairs(sums, 0, is_bf16);
      write_pairs(sums, 1, is_bf16);
    } else if (form_ == kFloats) {
      write_floats(sums, 0);
      write_floats(sums, 1);
    } else {
      write_scattered(problem.out.layout, sums, is_bf16);
    }
  }

  // For rows that saw no key. A second `write` of them all would be 6 to 8% of a kernel's PTX.
  FK_DEVICE void write_zeros(const AttentionProblem& problem, int channels) const {
    const Accumulator zeros[2] = {};
#pragma unroll 1
    for (int first = 0; first < channels; first += 16)
      from_channel(problem, first).write(problem, zeros);
  }

  // As 16-bit results, into the first rows of a tile.
  template <int kTiles, int kRows>
  FK_DEVICE void write(const Accumulator (&sums)[kTiles], SharedTile<kRows> tile) const {
#pragma unroll
    for (int across = 0; across < kTiles / 2; ++across) {
      Matrices pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs.pair[i] = packed(sums[2 * across + i / 2], i % 2);
      tile.store(0, across, pairs);
    }
  }

 private:
  enum Form { kPairs, kFloats, kScattered };

  FK_DEVICE bool leads(int row) const {
    return channels_[row] > 0 && first_channel_ == 0 && fragment_column() == 0;
  }

  FK_DEVICE float2 values(const Accumulator& sums, int row) const {
    return {sums.value[2 * row] * factor_[row], sums.value[2 * row + 1] * factor_[row]};
  }

  FK_DEVICE Pair packed(const Accumulator& sums, int row, bool is_bf16 = kIsBf16) const {
    const auto [x, y] = values(sums, row);
    return is_bf16 ? pack<true>(x, y) : pack<false>(x, y);
  }

  template <int kTiles>
  FK_DEVICE void write_pairs(const Accumulator (&sums)[kTiles], int row, bool is_bf16) const {
    const bool is_odd = lane_id() % 2;
    const int own = traded_channel(fragment_column());
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      const Pair low = packed(sums[tile], row, is_bf16),
                 high = packed(sums[tile + 1], row, is_bf16);
      store_if(8 * tile < channels_[row] - own, start_[row] + 2 * own + 16 * tile,
               traded(is_odd, low, high));
    }
  }

  // Lanes trade in the same way, for two sectors.
  template <int kTiles>
  FK_DEVICE void write_floats(const Accumulator (&sums)[kTiles], int row) const {
    const bool is_odd = fresh_lane_id() % 2;
    const int own = 8 * is_odd + 2 * (fresh_lane_id() & 2);
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      float quad[4];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float low = sums[tile].value[2 * row + j], high = sums[tile + 1].value[2 * row + j];
        const float taken = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
        quad[j] = (is_odd ? taken : low) * factor_[row];
        quad[2 + j] = (is_odd ? high : taken) * factor_[row];
      }
      store_if(8 * tile < channels_[row] - own, start_[row] + 4 * own + 32 * tile,
               bit_cast<uint4>(quad));
    }
  }

  // For results that are not aligned. It picks each tile out in turn: unrolled, its addresses would
  // take more registers than any kernel has to spare.
  template <int kTiles>
  FK_DEVICE void write_scattered(const RowLayout& layout, const Accumulator (&sums)[kTiles],
                                 bool is_bf16) const {
#pragma unroll 1
    for (int tile = 0; tile < kTiles; ++tile) {
      Accumulator own = sums[0];
#pragma unroll
      for (int i = 4; i < 4 * kTiles; ++i)
        own.value[i % 4] = pick_if(tile == i / 4, sums[i / 4].value[i % 4], own.value[i % 4]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        char* out = start_[i / 2] +
                    offset_of(8 * tile + 2 * (fresh_lane_id() % 4) + i % 2, layout.channel_stride);
        const float value = own.value[i] * factor_[i / 2];
        const bool is_real = 8 * tile < channels_[i / 2];
        store_if(is_real && layout.format == Type::kF32, out, bit_cast<Words<4>>(value));
        store_if(is_real && layout.format != Type::kF32, out,
                 uint16_t(is_bf16 ? pack<true>(value, 0) : pack<false>(value, 0)));
      }
    }
  }

  int first_channel_;
  Form form_;
  char* start_[2];
  int channels_[2];  // from the first; none for a row past the end
  float factor_[2];
};

}  // namespace fatattn::kernels
