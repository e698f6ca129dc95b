// The online softmax of 16 rows whose scores lie in accumulators: lane 4g + t has rows g and g + 8.
//
// Most tiles need no maximum. Their exponentials are taken against the reference as it stands, and
// their sum shows if that was too low. Only then, and for tiles with hidden keys, is it raised.
#pragma once

#include "fatkernels/ptx/mma.cuh"
#include "ops/attention/problem.h"

namespace fatattn::kernels {

using namespace fk::ptx;

// Weights are this many doublings larger than they should be, so that fp16 holds faint ones.
FK_HD constexpr int weight_boost(bool is_bf16) { return is_bf16 ? 0 : 8; }

template <int kKeys, bool kIsBf16>
class TileSoftmax {
 public:
  using Scores = Accumulator[kKeys / 8];
  using Weights = Matrices[kKeys / 16];

  static constexpr int kBoost = weight_boost(kIsBf16);

  // A weight is 2^(slope x + offset).
  struct Exponent {
    float slope[2], offset[2];
  };

  struct Sums {
    float of_row[2];

    // Not so for NaN either.
    FK_DEVICE bool are_safe() const { return of_row[0] + of_row[1] <= 65504; }
  };

  FK_DEVICE bool has_positive_scales() const { return scale_[0] > 0 && scale_[1] > 0; }

  // `scale` turns a row's dot products into scores.
  FK_DEVICE void set_scale(int row, float scale) { scale_[row] = scale; }

  // For dot products. A huge reference would not cancel exactly, and gives sums that are not safe.
  FK_DEVICE Exponent exponent() const {
    Exponent result;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      result.slope[row] = scale_[row] * kLog2e;
      result.offset[row] =
          fabsf(reference_[row]) < kHuge ? kBoost - reference_[row] * kLog2e : kInfinity;
    }
    return result;
  }

  // The weights of the eight keys from 8 * tile, before rounding. Tiles must come in order.
  static FK_DEVICE Accumulator powers(const Scores& scores, int tile, Exponent by, Sums& sums) {
    Accumulator result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float x = fast_exp2(fmaf(scores[tile].value[i], by.slope[i / 2], by.offset[i / 2]));
      result.value[i] = x;
      sums.of_row[i / 2] = tile == 0 && i % 2 == 0 ? x : sums.of_row[i / 2] + x;
    }
    return result;
  }

  static FK_DEVICE void round(const Accumulator& powers, int tile, Weights& weights) {
    const float* x = powers.value;
#pragma unroll
    for (int row = 0; row < 2; ++row)
      weights[tile / 2].pair[tile % 2 * 2 + row] = pack<kIsBf16>(x[2 * row], x[2 * row + 1]);
  }

  static FK_DEVICE Sums weigh(const Scores& scores, Exponent by, Weights& weights) {
    Sums sums;
#pragma unroll
    for (int tile = 0; tile < kKeys / 8; ++tile)
      round(powers(scores, tile, by, sums), tile, weights);
    return sums;
  }

  FK_DEVICE void accept(Sums sums) {
    sum_[0] += sums.of_row[0];
    sum_[1] += sums.of_row[1];
  }

  FK_DEVICE void scale(Scores& dots) const {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      float& x = dots[i / 4].value[i % 4];
      x = rounded_product(x, scale_[i / 2 % 2]);
    }
  }

  // Raises the reference to the maximum, and calls `shrink(row, factor)` if there are earlier sums.
  // Unless `is_scaled`, the scale must be positive. Gives the exponent for `scores`, which it may
  // change.
  template <class Shrink>
  FK_DEVICE Exponent raise(Scores& scores, bool is_scaled, Shrink shrink) {
    float top[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float tops[2] = {scores[0].value[2 * row], scores[0].value[2 * row + 1]};
#pragma unroll
      for (int i = 2; i < kKeys / 4; ++i)
        tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2].value[2 * row + i % 2]);
      const float own = rounded_product(fmaxf(tops[0], tops[1]), is_scaled ? 1 : scale_[row]);
      top[row] = fmaxf(reference_[row], lanes_max<1, 4>(own));
    }
    if (__any_sync(kAllLanes, sum_[0] + sum_[1] != 0)) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float factor = fast_exp(reference_[row] - top[row]);
        sum_[row] *= factor;
        shrink(row, factor);
      }
    }
    reference_[0] = top[0];
    reference_[1] = top[1];
    if (!is_scaled && __all_sync(kAllLanes, fmaxf(fabsf(top[0]), fabsf(top[1])) < kHuge))
      return exponent();
    return subtract_reference(scores, is_scaled);
  }

  FK_DEVICE float reference(int row) const { return reference_[row]; }

  // What only `raise` changes, for a loop that has no registers to keep it in.
  FK_DEVICE float4 saved() const { return {scale_[0], scale_[1], reference_[0], reference_[1]}; }
  FK_DEVICE void restore(float4 saved) {
    scale_[0] = saved.x, scale_[1] = saved.y, reference_[0] = saved.z, reference_[1] = saved.w;
  }

  // The whole warp calls this. The output is 2^kBoost times too large for it.
  FK_DEVICE SoftmaxState state(int row) const {
    return {reference_[row], lanes_sum<1, 4>(sum_[row]) * (1.0f / (1 << kBoost))};
  }

  // Makes `state(row)` give this.
  FK_DEVICE void adopt(int row, SoftmaxState state) {
    reference_[row] = state.reference;
    sum_[row] = fresh_lane_id() % 4 == 0 ? state.sum * (1 << kBoost) : 0;
  }

 private:
  static constexpr float kHuge = 2048;

  FK_DEVICE Exponent subtract_reference(Scores& scores, bool is_scaled) const {
    if (!is_scaled) scale(scores);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) scores[i / 4].value[i % 4] -= reference_[i / 2 % 2];
    return {{kLog2e, kLog2e}, {kBoost, kBoost}};
  }

  float scale_[2];
  float reference_[2] = {kLowestFloat, kLowestFloat};
  float sum_[2] = {};  // of this lane's keys only
};

template <int kTiles>
FK_DEVICE void scale_row(Accumulator (&sums)[kTiles], int row, float factor) {
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) sums[i / 2].value[2 * row + i % 2] *= factor;
}

// Of rows g + 8 * row, hides all but the tile's keys in `kept`.
template <int kTiles>
FK_DEVICE void keep_only(Accumulator (&scores)[kTiles], int row, KeyRange<int32_t> kept) {
  static_assert(kTiles <= 16);
  const int column = fresh_lane_id() % 4;
  const auto bits_below = [column](int key) {
    const int count = (key >> 3) * 2 + fk::clamp((key & 7) - 2 * column, 0, 2);
    return __funnelshift_lc(~0u, 0, fk::max(count, 0));
  };
  const uint32_t bits = bits_below(kept.end) & ~bits_below(kept.begin);
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    if (!(bits >> i & 1)) scores[i / 2].value[2 * row + i % 2] = -kInfinity;
  }
}

}  // namespace fatattn::kernels
