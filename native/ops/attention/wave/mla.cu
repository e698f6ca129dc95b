// MLA for 16 rows of a few requests. Eight warps share out each step of a tile, so that little is
// left to do when the last one lands:
//   dots      a quarter of the channels and half of the keys each
//   softmax   two rows each
//   sums      an eighth of the channels each
#include "fatkernels/ptx/variants.h"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/wave/block.cuh"

namespace fatattn::kernels::wave {

template <bool kIsBf16>
class LatentEngine {
  static constexpr int kBoost = weight_boost(kIsBf16);

 public:
  static constexpr float kOutputFactor = 1.0f / (1 << kBoost);

  static FK_DEVICE int warps_for(int) { return kWarps; }

  FK_DEVICE LatentEngine(const WaveParams& params, const Share& share, int32_t first_row, int rows)
      : params_(params),
        row_(first_row + fk::min(own_row(), rows - 1)),
        share_(share),
        end_(share.visible(params, first_row + fk::min(softmax_row(), rows - 1)).end) {}

  FK_DEVICE void load_queries() const {
    const int half = warp_ / kWarpgroupWarps;
    const auto slab = [](int index) { return shared_at(kWaveHeaderBytes + index * kRows * 128); };
    copy_queries<kSlabs / 2, kRows>(slab(half * kSlabs / 2),
                                    share_.row_of(params_, params_.q, row_) + half * kLatentDim,
                                    kLatentDim);
    if (half)
      copy_queries<1, kRows>(slab(kSlabs), share_.row_of(params_, params_.q_rope, row_),
                             2 * kRopeDim);
    commit_copies();
  }

  FK_DEVICE void take_queries() {
    wait_for_copies<0>();
    sync();
#pragma unroll
    for (int step = 0; step <= kSteps; ++step) {
      queries_[step] = slab_of<kRows>(shared_at(kWaveHeaderBytes), step).a_operand(0, across(step));
    }
  }

  FK_DEVICE void take(char* tile, int32_t first_key, bool) {
    publish_dots(tile);
    sync();
    weigh(first_key);
    sync();
    accumulate(tile);
  }

  FK_DEVICE void publish(const Ending<kLatentWave, kIsBf16>& ending) const {
    ending.publish_if(lane_id() % 16 == 0, softmax_row(),
                      {state_.reference, lanes_sum<1, 16>(state_.sum) * kOutputFactor});
    ending.publish(0, kChannels * warp_, output_, kOutputFactor);
  }

 private:
  static constexpr int kWarps = 8, kQuarters = 4, kRows = kLatentWave.group_rows;
  static constexpr int kKeys = kLatentWave.keys, kSlabs = kLatentWave.key_slabs;
  static constexpr int kChannels = kLatentDim / kWarps, kSteps = kLatentDim / kQuarters / 16;

  // It follows the queries. The padding spreads rows over the banks.
  struct Exchange {
    float2 dots[kQuarters][kRows][kKeys / 2 + 4];
    Pair weights[kRows][kKeys / 2 + 4];
    float shrink[kRows];
  };
  static constexpr int kQueryBytes = (kSlabs + 1) * kRows * 128;
  static_assert(kQueryBytes + sizeof(Exchange) <= kLatentWave.query_bytes);

  static FK_DEVICE Exchange& exchange() {
    return *reinterpret_cast<Exchange*>(shared_at(kWaveHeaderBytes + kQueryBytes));
  }
  static FK_DEVICE void sync() { sync_at(1, kWarps * kWarpSize); }
  static FK_DEVICE int softmax_row() { return threadIdx.x / 16; }

  // A warp's last step of the dot products is in the rope channels.
  template <int kTileRows>
  FK_DEVICE SharedTile<kTileRows> slab_of(char* tile, int step) const {
    return {tile + (step < kSteps ? warp_ % kQuarters * 2 : kSlabs) * kTileRows * 128};
  }
  FK_DEVICE int across(int step) const { return step < kSteps ? step : warp_ % kQuarters; }

  FK_DEVICE void publish_dots(char* tile) const {
    const int half = warp_ / kQuarters;
    Accumulator dots[2][2] = {};  // in two chains
#pragma unroll
    for (int step = 0; step <= kSteps; ++step) {
      mma_wide<kIsBf16>(dots[step % 2], queries_[step],
                        slab_of<kKeys>(tile, step).b_operands_by_rows(half, across(step)));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float *even = dots[0][i / 2].value + i % 2 * 2, *odd = dots[1][i / 2].value + i % 2 * 2;
      exchange().dots[warp_ % kQuarters][fragment_row() + i % 2 * 8]
                     [8 * half + i / 2 * 4 + fragment_column()] = {even[0] + odd[0],
                                                                   even[1] + odd[1]};
    }
  }

  // A lane has two keys of one row.
  FK_DEVICE void weigh(int32_t first_key) {
    const int row = softmax_row(), pair = lane_id() % 16;
    float2 parts[kQuarters];
#pragma unroll
    for (int i = 0; i < kQuarters; ++i) parts[i] = exchange().dots[i][row][pair];
    float scores[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float dot =
          ((&parts[0].x)[i] + (&parts[1].x)[i]) + ((&parts[2].x)[i] + (&parts[3].x)[i]);
      scores[i] =
          first_key + 2 * pair + i < end_ ? rounded_product(dot, params_.scale) : -kInfinity;
    }
    float shrink = 1;
    const float top = fmaxf(scores[0], scores[1]);
    if (__any_sync(kAllLanes, top - state_.reference > kSlack)) {
      const float reference = fmaxf(state_.reference, lanes_max<1, 16>(top));
      shrink = fast_exp(state_.reference - reference);
      state_ = {reference, state_.sum * shrink};
    }
#pragma unroll
    for (float& score : scores) score = fast_exp2(fmaf(score - state_.reference, kLog2e, kBoost));
    state_.sum += scores[0] + scores[1];
    exchange().weights[row][pair] = pack<kIsBf16>(scores[0], scores[1]);
    if (pair == 0) exchange().shrink[row] = shrink;
  }

  // Each tile's sums start from zero, so there is no limit to the keys; see longest_sum.
  FK_DEVICE void accumulate(char* tile) {
    const SharedTile<kKeys> values{tile + warp_ * SharedTile<kKeys>::kSlabBytes};
    Accumulator sums[kChannels / 8] = {};
#pragma unroll
    for (int down = 0; down < kKeys / 16; ++down) {
      const Matrices weights = load_matrices(reinterpret_cast<const char*>(
          &exchange().weights[lane_id() % 16][8 * down + lane_id() / 16 * 4]));
#pragma unroll
      for (int step = 0; step < kChannels / 16; ++step)
        mma_wide<kIsBf16>(sums + 2 * step, weights, values.b_operands_by_channels(down, step));
    }
    const float shrink[] = {exchange().shrink[fragment_row()],
                            exchange().shrink[fragment_row() + 8]};
#pragma unroll
    for (int i = 0; i < kChannels / 2; ++i) {
      float& total = output_[i / 4].value[i % 4];
      total = fmaf(total, shrink[i / 2 % 2], sums[i / 4].value[i % 4]);
    }
  }

  // By which a score may pass the reference. Its boosted weight must fit fp16.
  static constexpr float kSlack = 4;

  const WaveParams& params_;
  const int32_t row_;  // whose query this thread loads
  const Share& share_;
  const int32_t end_;  // of the keys that its row of the softmax sees
  const int warp_ = warp_id();
  Matrices queries_[kSteps + 1] = {};
  SoftmaxState state_;  // each lane sums only its own keys until the end
  Accumulator output_[kChannels / 8] = {};
};

template <bool kIsBf16>
__global__ void __launch_bounds__(kLatentWave.threads, 1)
    mla_hopper(const __grid_constant__ WaveParams params) {
  run_block<LatentEngine<kIsBf16>, kLatentWave, kIsBf16>(params);
}

FK_GROUP(mla_mma_hopper) { return listed_variants<mla_hopper<false>, mla_hopper<true>>(); }

}  // namespace fatattn::kernels::wave
