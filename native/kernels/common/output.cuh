// Writes one row of sums from accumulators, as a result or as a partial record.
#pragma once

#include "core/split.h"
#include "device/mma.cuh"

namespace fatattn::kernels {

using namespace device;

// The whole warp calls these, each quad of lanes for its own row.
template <int kChannels, bool kIsBf16>
struct OutputRow {
  const Accumulator (&sums)[kChannels / 8];
  int row;  // 0 or 1, for g or g + 8
  int first_channel;
  bool is_real;

  FATATTN_DEVICE void finish(const AttentionProblem& problem, SoftmaxState state, float factor,
                             const RowTarget& target) const {
    factor *= target.finish(problem, state, is_real && first_channel == 0 && fragment_column() == 0);
    const RowLayout& layout = problem.out.layout;
    if (FATATTN_RARELY(layout.format == Type::kF32 || layout.alignment < 8)) {
      return write_singly(problem, target.out, factor);
    }
    // Neighbouring lanes trade, so that each has four channels and a quad fills a sector.
    const bool is_odd = lane_id() % 2;
    const int own = first_channel + 8 * is_odd + 4 * (fragment_column() / 2);
    const int count = is_real ? problem.value_dim() - own : 0;
#pragma unroll
    for (int tile = 0; tile < kChannels / 8; tile += 2) {
      const Pair low = packed(tile, factor), high = packed(tile + 1, factor);
      const Pair taken = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
      store_if(8 * tile < count, target.out + 2 * own + 16 * tile,
               Words<8>{{is_odd ? taken : low, is_odd ? high : taken}});
    }
  }

  FATATTN_DEVICE void store(const AttentionProblem& problem, const KeySplit& split, SoftmaxState state,
                            float factor, float* record) const {
    const int own = first_channel + 2 * fragment_column();
    const int count = is_real ? problem.value_dim() - own : 0;
    store_if(is_real && own == 0, reinterpret_cast<char*>(record + split.state_offset()), bit_cast<Words<8>>(state));
#pragma unroll
    for (int tile = 0; tile < kChannels / 8; ++tile) {
      store_if(8 * tile < count, reinterpret_cast<char*>(record + own + 8 * tile),
               bit_cast<Words<8>>(pair(tile, factor)));
    }
  }

 private:
  FATATTN_DEVICE float2 pair(int tile, float factor) const {
    return {sums[tile].value[2 * row] * factor, sums[tile].value[2 * row + 1] * factor};
  }

  FATATTN_DEVICE Pair packed(int tile, float factor) const {
    return pack<kIsBf16>(pair(tile, factor).x, pair(tile, factor).y);
  }

  FATATTN_DEVICE void write_singly(const AttentionProblem& problem, char* out, float factor) const {
    const RowLayout& layout = problem.out.layout;
    const int own = first_channel + 2 * fragment_column();
    const int count = is_real ? problem.value_dim() - own : 0;
    const bool is_f32 = layout.format == Type::kF32;
    out += offset_of(own, layout.channel_stride);
#pragma unroll
    for (int i = 0; i < kChannels / 4; ++i) {
      const float value = sums[i / 2].value[2 * row + i % 2] * factor;
      store_if(is_f32 && i / 2 * 8 < count, out, bit_cast<Words<4>>(value));
      store_if(!is_f32 && i / 2 * 8 < count, out, uint16_t(pack<kIsBf16>(value, 0)));
      out += (i % 2 ? 7 : 1) * layout.channel_stride;
    }
  }
};

}  // namespace fatattn::kernels
