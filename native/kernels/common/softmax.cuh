// The online softmax of 16 rows whose scores lie in accumulators: lane 4g + t has rows g and g + 8.
//
// Most tiles need no maximum. `try_weigh` takes exponentials against the reference as it stands,
// and notices from their sum if that was too low. Only then, and for tiles with hidden keys, does
// `weigh` find the maximum and rescale the output.
#pragma once

#include "core/attention.h"
#include "device/mma.cuh"

namespace fatattn::kernels {

using namespace device;

template <int kKeys, bool kIsBf16>
class TileSoftmax {
 public:
  using Scores = Accumulator[kKeys / 8];
  using Weights = Matrices[kKeys / 16];

  // Weights are this many doublings larger than they should be, so that fp16 holds faint ones.
  static constexpr int kBoost = kIsBf16 ? 0 : 8;

  struct Sums {
    float of_row[2];

    // False for NaN too.
    FATATTN_DEVICE bool are_safe() const { return of_row[0] + of_row[1] <= 65504; }
  };

  // `scale` turns a row's dot products into scores.
  FATATTN_DEVICE void set_scale(int row, float scale) { scale_[row] = scale; }

  // If the result is safe in every lane, `accept` it.
  FATATTN_DEVICE Sums try_weigh(const Scores& dots, Weights& weights) const {
    float slope[2], offset[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      slope[row] = scale_[row] * kLog2e;
      // A huge reference would not cancel exactly, and is made to fail.
      offset[row] = fabsf(reference_[row]) < 2048 ? kBoost - reference_[row] * kLog2e : kInfinity;
    }
    return exponentiate(dots, weights, [&](float x, int row) { return fmaf(x, slope[row], offset[row]); });
  }

  FATATTN_DEVICE void accept(Sums sums) {
    sum_[0] += sums.of_row[0];
    sum_[1] += sums.of_row[1];
  }

  FATATTN_DEVICE void scale(Scores& dots) const {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      float& x = dots[i / 4].value[i % 4];
      x = rounded_product(x, scale_[i / 2 % 2]);
    }
  }

  template <int kOutputTiles>
  FATATTN_DEVICE void weigh(const Scores& scores, Weights& weights, Accumulator (&output)[kOutputTiles]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float tops[2] = {reference_[row], reference_[row]};
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2].value[2 * row + i % 2]);
      const float top = lanes_max<1, 4>(fmaxf(tops[0], tops[1]));
      const float shrink = fast_exp(reference_[row] - top);
      reference_[row] = top;
      sum_[row] *= shrink;
#pragma unroll
      for (int i = 0; i < 2 * kOutputTiles; ++i) output[i / 2].value[2 * row + i % 2] *= shrink;
    }
    accept(exponentiate(scores, weights, [&](float x, int row) { return fmaf(x - reference_[row], kLog2e, kBoost); }));
  }

  // The whole warp calls this. The output is 2^kBoost times too large for it.
  FATATTN_DEVICE SoftmaxState state(int row) const {
    return {reference_[row], lanes_sum<1, 4>(sum_[row]) * (1.0f / (1 << kBoost))};
  }

 private:
  template <class Exponent>
  static FATATTN_DEVICE Sums exponentiate(const Scores& scores, Weights& weights, Exponent exponent) {
    Sums sums;
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int row = i % 2;
      const float* pair = scores[i / 2].value + 2 * row;
      const float first = fast_exp2(exponent(pair[0], row)), second = fast_exp2(exponent(pair[1], row));
      sums.of_row[row] = i < 2 ? first + second : sums.of_row[row] + (first + second);
      weights[i / 4].pair[i % 4] = pack<kIsBf16>(first, second);
    }
    return sums;
  }

  float scale_[2];
  float reference_[2] = {kLowestFloat, kLowestFloat};
  float sum_[2] = {};  // of this lane's keys only
};

// Of rows g + 8 * row, hides all but the tile's keys in `kept`.
template <int kTiles>
FATATTN_DEVICE void keep_only(Accumulator (&scores)[kTiles], int row, KeyRange<int32_t> kept) {
  static_assert(kTiles <= 16);
  const auto bits_below = [](int key) {
    const int count = (key >> 3) * 2 + clamped((key & 7) - 2 * fragment_column(), 0, 2);
    return __funnelshift_lc(~0u, 0, larger(count, 0));
  };
  const uint32_t bits = bits_below(kept.end) & ~bits_below(kept.begin);
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    if (!(bits >> i & 1)) scores[i / 2].value[2 * row + i % 2] = -kInfinity;
  }
}

}  // namespace fatattn::kernels
