// Several tokens for each of a few requests, as in speculative decoding. A warpgroup has 64 rows.
#include "fatkernels/ptx/tma.cuh"
#include "fatkernels/ptx/variants.h"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/wave/block.cuh"

namespace fatattn::kernels::wave {

template <int kIndex>
constexpr WaveVariant kVariantAt = kWaveVariants[kIndex];

template <const WaveVariant& kVariant, bool kIsBf16>
class WgmmaEngine {
  static constexpr int kKeys = kVariant.keys, kDim = kVariant.dim, kSlabs = kVariant.key_slabs;
  static constexpr int kQueryBytes = kVariant.query_bytes;
  using Softmax = TileSoftmax<kKeys, kIsBf16>;

 public:
  static FK_DEVICE int warps_for(int rows) { return rows / 16; }

  FK_DEVICE WgmmaEngine(const WaveParams& params, const Share& share, int32_t first_row, int rows)
      : params_(params), share_(share), first_row_(first_row), rows_(rows) {
    softmax_.set_scale(0, params.scale);
    softmax_.set_scale(1, params.scale);
  }

  FK_DEVICE void load_queries() const {
#pragma unroll 1
    for (int first = 0; first < kWarpgroupRows; first += 16) {
      const int row = group() * kWarpgroupRows + first + own_row();
      copy_queries<kSlabs, kWarpgroupRows>(
          shared_at(queries_offset() + 128 * first),
          share_.row_of(params_, params_.q, first_row_ + fk::min(row, rows_ - 1)), params_.q.bytes);
    }
    commit_copies();
  }

  FK_DEVICE void take_queries() const {
    wait_for_copies<0>();
    sync_at(1 + group(), kWarpgroupThreads);
  }

  FK_DEVICE void take(char* tile, int32_t first_key, bool is_first) {
    const SharedTile<kWarpgroupRows> queries{shared_at(queries_offset())};
    const SharedTile<kKeys> keys{tile}, values{tile + kSlabs * keys.kSlabBytes};
    const bool is_plain = !is_first && first_key >= plain_.begin && first_key + kKeys <= plain_.end;
    if (!is_plain) fence_async_access();  // only those have rows that came by cp.async
    typename Softmax::Scores dots;
    begin_products();
    wgmma<kIsBf16, false, false>(dots, Descriptor::over_channels(queries, 0),
                                 Descriptor::over_channels(keys, 0));
#pragma unroll
    for (int step = 1; step < kDim / 16; ++step) {
      wgmma<kIsBf16, true, false>(dots, Descriptor::over_channels(queries, step),
                                  Descriptor::over_channels(keys, step));
    }
    commit_products();
    wait_for_products<0>(dots);
    typename Softmax::Weights weights;
    weigh(dots, first_key, is_plain, weights);
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      wgmma_over_rows<kIsBf16>(output_, weights[step], values, step);
    commit_products();
    wait_for_products<0>(output_);
  }

  FK_DEVICE void publish(const Ending<kVariant, kIsBf16>& ending) const {
    const SoftmaxState upper = softmax_.state(0), lower = softmax_.state(1);
    ending.publish_if(fragment_column() < 2, 16 * warp_ + fragment_row() + 8 * fragment_column(),
                      fragment_column() ? lower : upper);
    ending.publish(16 * warp_, 0, output_, 1.0f / (1 << Softmax::kBoost));
  }

 private:
  FK_DEVICE int group() const { return warp_ / kWarpgroupWarps; }
  FK_DEVICE int queries_offset() const { return kWaveHeaderBytes + group() * kQueryBytes; }

  // To one of the warp's rows. Those past the end repeat the last.
  FK_DEVICE KeyRange<int32_t> visible(int row) const {
    return share_.visible(params_, first_row_ + fk::min(16 * warp_ + row, rows_ - 1));
  }

  FK_DEVICE void weigh(typename Softmax::Scores& dots, int32_t first_key, bool is_plain,
                       typename Softmax::Weights& weights) {
    if (!FK_RARELY(!is_plain)) {
      const auto sums = Softmax::weigh(dots, softmax_.exponent(), weights);
      if (!FK_RARELY(!__all_sync(kAllLanes, sums.are_safe()))) return softmax_.accept(sums);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const auto [begin, end] = visible(fresh_lane_id() / 4 + 8 * row);
      keep_only(dots, row, {begin - first_key, end - first_key});
    }
    const auto exponent = softmax_.raise(
        dots, false, [&](int row, float factor) { scale_row(output_, row, factor); });
    softmax_.accept(Softmax::weigh(dots, exponent, weights));
  }

  const WaveParams& params_;
  const Share& share_;
  const int32_t first_row_;
  const int rows_, warp_ = warp_id();
  const KeyRange<int32_t> plain_{uniform(visible(15).begin), uniform(visible(0).end)};
  Softmax softmax_;
  Accumulator output_[kDim / 8] = {};
};

template <int kIndex, bool kIsBf16>
__global__ void __launch_bounds__(kWaveVariants[kIndex].threads, 1)
    decode_wgmma(const __grid_constant__ WaveParams params) {
  run_block<WgmmaEngine<kVariantAt<kIndex>, kIsBf16>, kVariantAt<kIndex>, kIsBf16>(params);
}

FK_GROUP(decode_wgmma) {
  return numbered_variants<2 * std::extent_v<decltype(kWaveVariants)>>(
      [](auto index) { return decode_wgmma<index / 2, index % 2>; });
}

}  // namespace fatattn::kernels::wave
