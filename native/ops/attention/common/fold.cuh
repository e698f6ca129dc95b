// Finishes rows whose keys were cut in two, if the second part's records were ready when the first
// began. The first then writes none: it adds the second's to its accumulators. The arithmetic is
// the combiner's, step for step, so the bits do not depend on which of the two did it.
#pragma once

#include "fatkernels/ptx/mma.cuh"
#include "ops/attention/common/partial.cuh"

namespace fatattn::kernels {

// For a lane's row g or g + 8.
struct Fold {
  float first_weight, second_weight;

  // Gives the state of the whole row.
  FK_DEVICE SoftmaxState weigh(SoftmaxState first, const KeySplit& split, const float* record) {
    const SoftmaxState second = Partial::load(record, 0, split.state_offset()).state;
    const float top = fmaxf(first.reference, second.reference);
    *this = {fast_exp(first.reference - top), fast_exp(second.reference - top)};
    return {top, of(first.sum, second.sum)};
  }

  // `factor` brings the sums to the scale of a record. kBatch loads are in flight together.
  template <int kBatch, int kTiles>
  FK_DEVICE void add(Accumulator (&sums)[kTiles], int row, float factor, const float* record,
                     int channels) const {
    const auto* pairs = reinterpret_cast<const float2*>(record) + fresh_lane_id() % 4;
#pragma unroll
    for (int first = 0; first < kTiles; first += kBatch) {
      if (8 * first >= channels) return;  // also keeps ptxas from moving later loads up
#pragma unroll
      for (int tile = first; tile < first + kBatch; ++tile) {
        const float2 second = 8 * tile < channels ? __ldcg(pairs + 4 * tile) : float2{};
        float* own = sums[tile].value + 2 * row;
        own[0] = of(rounded_product(own[0], factor), second.x);
        own[1] = of(rounded_product(own[1], factor), second.y);
      }
    }
  }

 private:
  FK_DEVICE float of(float first, float second) const {
    return fmaf(second, second_weight, fmaf(first, first_weight, 0));
  }
};

}  // namespace fatattn::kernels
