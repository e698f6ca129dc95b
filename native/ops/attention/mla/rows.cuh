// The softmax of sixteen rows of a segment, in one warp.
#pragma once

#include "ops/attention/common/epilogue.cuh"
#include "ops/attention/common/fold.cuh"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/mla/block.cuh"

namespace fatattn::kernels::mla {

template <int kKeys, bool kIsBf16>
class RowTile {
 public:
  using Softmax = TileSoftmax<kKeys, kIsBf16>;
  using Scores = typename Softmax::Scores;
  using Weights = typename Softmax::Weights;
  static constexpr float kOutputFactor = 1.0f / (1 << Softmax::kBoost);

  FK_DEVICE void start(const MlaParams& params) {
    softmax_.set_scale(0, params.problem.scale);
    softmax_.set_scale(1, params.problem.scale);
  }

  // Whether staging scaled any of these rows. No tile is plain then, so that the usual way through
  // them needs no registers for that.
  static FK_DEVICE bool has_factors(const MlaParams& params, const MlaBlock& block, int first_row) {
    return FK_RARELY(params.config.has_query_factors) &&
           __any_sync(kAllLanes, factor(params, block, first_row + fresh_lane_id() % 16) != 1);
  }

  // Calls `shrink(row, factor)` for both rows, if earlier sums must shrink.
  // `first_row()` is called only on the rare path, so that it holds no register. A first tile is
  // never plain, since it sets the reference.
  template <class FirstRow, class Shrink>
  FK_DEVICE void weigh(const MlaParams& params, const MlaBlock& block, FirstRow first_row,
                       int first_key, bool is_plain, Scores& dots, Weights& weights,
                       Shrink shrink) {
    if (!FK_RARELY(!is_plain)) {
      const auto sums = Softmax::weigh(dots, softmax_.exponent(), weights);
      if (!FK_RARELY(!__all_sync(kAllLanes, sums.are_safe()))) return softmax_.accept(sums);
    }
    const bool is_masked = params.problem.mask && first_key + kKeys > uniform(block.plain_end);
    const bool is_scaled =
        is_masked || params.config.has_query_factors || params.problem.scale <= 0;
    if (FK_RARELY(is_scaled)) {
#pragma unroll
      for (int row = 0; row < 2 && params.config.has_query_factors; ++row)
        scale_row(dots, row, factor(params, block, first_row() + fresh_lane_id() / 4 + 8 * row));
      softmax_.scale(dots);
      if (is_masked) add_mask(params, block, first_row(), first_key, dots);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row)
      keep_only(
          dots, row,
          {0, block.key_end(params, first_row() + fresh_lane_id() / 4 + 8 * row) - first_key});
    const auto exponent = softmax_.raise(dots, is_scaled, shrink);
    softmax_.accept(Softmax::weigh(dots, exponent, weights));
  }

  FK_DEVICE float reference(int row) const { return softmax_.reference(row); }

  // Takes in the states of the second of two parts. Whoever holds the sums must add its records.
  FK_DEVICE void fold(const MlaParams& params, const MlaBlock& block, int first_row,
                      Fold (&folds)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float* record = block.record_of(params, 1, first_row + fragment_row() + 8 * row);
      softmax_.adopt(row, folds[row].weigh(softmax_.state(row), params.split, record));
    }
  }

  FK_DEVICE OutputRows<kIsBf16> finish(const MlaParams& params, const MlaBlock& block,
                                       int first_row, int first_channel,
                                       bool has_folded = false) const {
    const int first = first_row + fragment_row();
    OutputRows<kIsBf16> rows(params.problem, first_channel,
                             {first < block.rows, first + 8 < block.rows},
                             has_folded ? 1 : kOutputFactor);
    const Segment& segment = block.work.segment;
    const bool is_whole = uniform(segment.slots.count == 1 || has_folded);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (is_whole) {
        rows.aim_at_result(params.problem, row, softmax_.state(row),
                           block.target(params, first + 8 * row));
      } else {
        rows.aim_at_record(params.split, row, softmax_.state(row),
                           block.record_of(params, segment.part, first + 8 * row));
      }
    }
    return rows;
  }

 private:
  static FK_DEVICE float factor(const MlaParams& params, const MlaBlock& block, int row) {
    return load_as<float>(block.query(params, row).latent + kLatentRowBytes);
  }

  // It is fp16, in whole pairs.
  static FK_DEVICE void add_mask(const MlaParams& params, const MlaBlock& block, int first_row,
                                 int first_key, Scores& scores) {
    const Mask& mask = params.problem.mask;
    const int lane = fresh_lane_id(), first = first_key + lane % 4 * 2;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int32_t query = block.row(params.config, first_row + lane / 4 + 8 * row).query;
      const char* start = stepped(mask.covered_row(block.work.request.index, 0, query), first, 2);
      const int covered = query < int32_t(mask.queries) ? int32_t(mask.keys) - first : 0;
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) {
        const float2 biases = unpack<false>(load_if(8 * i < covered, start + 16 * i, uint32_t{0}));
        scores[i].value[2 * row] += biases.x;
        scores[i].value[2 * row + 1] += biases.y;
      }
    }
  }

  Softmax softmax_;
};

}  // namespace fatattn::kernels::mla
