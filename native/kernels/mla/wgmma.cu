// MLA on Hopper, for 64 rows. One warpgroup holds the queries in registers, scores each tile and
// does the softmax. Two more each hold half of the output, add up the values, and load the tiles.
//
// A segment passes through the ring as the two halves of its queries, and then its tiles. A tile's
// weights take the place of its rope channels.
#include "device/tma.cuh"
#include "device/wgmma.cuh"
#include "kernels/common/variants.cuh"
#include "kernels/mla/feed.cuh"
#include "kernels/mla/rows.cuh"

namespace fatattn::kernels {

using namespace mla;

constexpr int kKeys = kMlaWgmmaKeys, kStages = kMlaWgmmaStages;
constexpr int kAdderThreads = 2 * kWarpgroupThreads;
constexpr int kLoaderThreads = 4 * kKeys;  // among the adders: eight to a row, in two passes
constexpr int kQueryEntries = 2, kQuerySlabs = kLatentSlabs / kQueryEntries;
enum NamedBarrier { kScorers = 1, kAdders, kAimed };

struct WgmmaHeader {
  MlaBlock block;
  Barrier filled[kStages], weighed[kStages];
  float2 shrink[kStages][kMlaWgmmaRows / 2];  // rows g and g + 8 of each warp
};
static_assert(sizeof(WgmmaHeader) <= 2048);

FATATTN_DEVICE WgmmaHeader& header() { return *reinterpret_cast<WgmmaHeader*>(shared_at(0)); }
FATATTN_DEVICE SharedTile<kMlaWgmmaRows> rope_queries() { return {shared_at(2048)}; }
FATATTN_DEVICE SharedTile<kKeys> tile(RingPlace place) {
  return {shared_at(kMlaWgmmaHeaderBytes + place.stage * kKeys * kLatentRowBytes)};
}
FATATTN_DEVICE SharedTile<kMlaWgmmaRows> query_half(RingPlace place) { return {tile(place).data}; }
FATATTN_DEVICE char* weights_of(RingPlace place, int step) {
  return rope_slab(tile(place)).data + step * kMlaWgmmaRows * 32;
}
FATATTN_DEVICE float2& shrink_factors(RingPlace place) {
  return header().shrink[place.stage][threadIdx.x % kWarpgroupThreads / 4];
}

// At a segment's end, where each thread's rows go.
template <bool kIsBf16>
FATATTN_DEVICE OutputRows<kIsBf16>& aimed_rows() {
  return reinterpret_cast<OutputRows<kIsBf16>*>(
      rope_queries().data)[threadIdx.x % kWarpgroupThreads];
}

FATATTN_DEVICE int tile_count() {
  const KeyRange<int32_t> keys = header().block.keys();
  return uniform(ceil_div(larger(keys.end - keys.begin, 0), kKeys));
}

template <bool kIsBf16>
class Scorer {
 public:
  FATATTN_DEVICE explicit Scorer(const MlaParams& params) : params_(params) {}

  FATATTN_DEVICE void attend() {
    const MlaBlock& block = header().block;
    const int tiles = tile_count(), first_key = uniform(block.keys().begin), warp = warp_id();
    Rows rows;
    rows.start(params_, block, 16 * warp);
    if (tiles > 0) {
      Matrices queries[kLatentDim / 16];
      take_queries(queries);
      typename Rows::Weights weights = {};
#pragma unroll 1
      for (int index = 0; index < tiles; ++index) {
        typename Rows::Scores dots;
        const RingPlace before = place_;
        place_.advance(kStages);
        dot(queries, dots, [&] { hand_over(before, weights); });
        float2 shrink{1, 1};
        rows.weigh(params_, block, first_key + index * kKeys, index == 0, dots, weights,
                   [&](int row, float factor) { (row ? shrink.y : shrink.x) = factor; });
        if (fragment_column() == 0) shrink_factors(place_) = shrink;
      }
      hand_over(place_, weights);
      place_.advance(kStages);
    }
    aimed_rows<kIsBf16>() = rows.finish(params_, block, 0);
    arrive_at(kAimed, kMlaWgmmaThreads);
  }

 private:
  using Rows = RowTile<kKeys, kIsBf16>;

  FATATTN_DEVICE void take_queries(Matrices (&queries)[kLatentDim / 16]) {
    const int warp = warp_id();
#pragma unroll
    for (int entry = 0; entry < kQueryEntries; ++entry) {
      if (entry > 0) {
        header().weighed[place_.stage].arrive_as_warp();
        place_.advance(kStages);
      }
      header().filled[place_.stage].wait(place_.lap);
#pragma unroll
      for (int step = 0; step < 4 * kQuerySlabs; ++step)
        queries[4 * kQuerySlabs * entry + step] = query_half(place_).a_operand(warp, step);
    }
  }

  static FATATTN_DEVICE void hand_over(RingPlace place, const typename Rows::Weights& weights) {
    const int lane = fresh_lane_id(), row = threadIdx.x / kWarpSize * 16 + lane % 16;
    sync_at(kScorers, kWarpgroupThreads);  // no warp still reads the rope channels
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) store_matrices(weights_of(place, step) + 16 * (lane / 16 * kMlaWgmmaRows + row), weights[step]);
    fence_async_access();
    header().weighed[place.stage].arrive_as_warp();
  }

  // The tile before is handed over `meanwhile`, so that its sums fill the time of this one's softmax.
  template <class Action>
  FATATTN_DEVICE void dot(const Matrices (&queries)[kLatentDim / 16], typename Rows::Scores& dots, Action meanwhile) {
    header().filled[place_.stage].wait(place_.lap);
    fence_async_access();
    begin_products();
    const auto keys = [&](int step) { return Descriptor::over_channels(tile(place_), step); };
    wgmma<kIsBf16, false, false>(dots, queries[0], keys(0));
#pragma unroll
    for (int step = 1; step < kLatentDim / 16; ++step) {
      wgmma<kIsBf16, true, false>(dots, queries[step], keys(step));
    }
#pragma unroll
    for (int step = 0; step < kRopeDim / 16; ++step) {
      wgmma<kIsBf16, true, false>(dots, Descriptor::over_channels(rope_queries(), step),
                                  keys(kLatentDim / 16 + step));
    }
    commit_products();
    meanwhile();
    wait_for_products<0>(dots);
  }

  const MlaParams& params_;
  RingPlace place_;
};

template <bool kIsBf16>
class Adder {
 public:
  FATATTN_DEVICE explicit Adder(const MlaParams& params) : params_(params) {}

  FATATTN_DEVICE void attend() {
    const MlaBlock& block = header().block;
    const int tiles = tile_count();
    Accumulator output[kChannels / 8] = {};
    if (tiles > 0) {
      Walks walks{{params_, block, own_row()}, {params_, block, own_row() + kKeys / 2}};
      if (is_loader_) {
        load_queries();
#pragma unroll 1
        for (int index = 0; index < smaller(tiles, kStages - kQueryEntries); ++index)
          load_tile(walks);
      }
#pragma unroll 1
      for (int entry = 0; entry < kQueryEntries; ++entry, used_.advance(kStages)) {
        header().weighed[used_.stage].wait(used_.lap);
        if (is_loader_ && kStages - kQueryEntries + entry < tiles) load_tile(walks);
      }
      // Copies hold up the warp that issues them, so half of them go beside its products.
#pragma unroll 1
      for (int index = 0; index < tiles; ++index, used_.advance(kStages)) {
        header().weighed[used_.stage].wait(used_.lap);
        start_sum(output);
        if (is_loader_ && index > 0 && index - 1 + kStages < tiles) load_half<1>(walks);
        wait_for_products<0>(output);
        sync_at(kAdders, kAdderThreads);
        if (is_loader_ && index + kStages < tiles) load_half<0>(walks);
      }
    }
    sync_at(kAimed, kMlaWgmmaThreads);
    aimed_rows<kIsBf16>()
        .from_channel(params_.problem, kChannels * half_)
        .write(params_.problem, output);
  }

 private:
  static constexpr int kChannels = kLatentDim / 2;
  using Walks = RowWalk<kKeys>[2];

  static FATATTN_DEVICE int thread() { return threadIdx.x - kWarpgroupThreads; }
  static FATATTN_DEVICE int own_row() { return thread() / 8; }  // and the one half a tile further

  FATATTN_DEVICE void finish_loading() {
    header().filled[loaded_.stage].arrive_when_copied();
    loaded_.advance(kStages);
  }

  FATATTN_DEVICE void load_queries() {
    const MlaBlock& block = header().block;
#pragma unroll 1
    for (int entry = 0; entry < kQueryEntries; ++entry) {
#pragma unroll 1
      for (int first = 0; first < kMlaWgmmaRows; first += kKeys / 2) {
        const int row = first + own_row();
        if (uniform(row) >= kMlaWgmmaRows) break;
        copy_slabs<kQuerySlabs>(
            block.query(params_.shape, params_.problem.q, row) + entry * kQuerySlabs * 128, row,
            query_half(loaded_));
        if (entry == 0)
          copy_slabs<1>(block.query(params_.shape, params_.shape.q_rope, row), row, rope_queries());
      }
      finish_loading();
    }
  }

  template <int kHalf>
  FATATTN_DEVICE void load_half(Walks& walks) {
    walks[kHalf].copy_next(params_, header().block, own_row() + kHalf * kKeys / 2, tile(loaded_));
    if (kHalf == 1) finish_loading();
  }

  FATATTN_DEVICE void load_tile(Walks& walks) {
    load_half<0>(walks);
    load_half<1>(walks);
  }

  FATATTN_DEVICE void start_sum(Accumulator (&output)[kChannels / 8]) const {
    const float2 shrink = shrink_factors(used_);
    if (FATATTN_RARELY(__any_sync(kAllLanes, shrink.x != 1 || shrink.y != 1))) {
      scale_row(output, 0, shrink.x);
      scale_row(output, 1, shrink.y);
    }
    const SharedTile<kKeys> values{tile(used_).data +
                                   half_ * (kChannels / 64) * SharedTile<kKeys>::kSlabBytes};
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma<kIsBf16, true, true>(output, Descriptor::of_octets(weights_of(used_, step)),
                                 Descriptor::over_rows(values, step));
    }
    commit_products();
  }

  const MlaParams& params_;
  const int half_ = uniform(thread() / kWarpgroupThreads);
  const bool is_loader_ = uniform(thread() < kLoaderThreads);
  RingPlace loaded_, used_;
};

template <bool kIsBf16>
__global__ void __launch_bounds__(kMlaWgmmaThreads, 1)
    mla_wgmma(const __grid_constant__ MlaParams params) {
  if (threadIdx.x < kStages) {
    header().filled[threadIdx.x].init(kLoaderThreads);
    header().weighed[threadIdx.x].init(kWarpgroupWarps);
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (warp_id() < kWarpgroupWarps) {
    raise_registers_to<184>();
    Scorer<kIsBf16> scorer(params);
    header().block.for_each_segment<true>(params, [&] { scorer.attend(); });
  } else {
    lower_registers_to<160>();
    Adder<kIsBf16> adder(params);
    header().block.for_each_segment<false>(params, [&] { adder.attend(); });
  }
}

const void* mla_wgmma_kernel(int variant) {
  return numbered_kernel<2>(variant, [](auto index) { return mla_wgmma<index>; });
}

}  // namespace fatattn::kernels
