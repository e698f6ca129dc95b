// The producer warpgroup of the wgmma kernel. With TMA, one warp loads K, one V and two the
// queries. Otherwise two load K and two V, and all help with the queries. The first also draws the
// items.
#pragma once

#include "fatkernels/ptx/atomic.cuh"
#include "fatkernels/ptx/tma.cuh"
#include "ops/attention/prefill/gather.cuh"
#include "ops/attention/prefill/queries.cuh"
#include "ops/attention/prefill/stages.cuh"
#include "ops/attention/prefill/walk.cuh"

namespace fatattn::kernels::prefill {

// A block's first item is its own number, and it draws the others. The workspace may hold anything,
// so the count is valid only under a tag, which the first block to come sets and the last draw
// clears.
class Dealer {
 public:
  FATATTN_DEVICE explicit Dealer(const TiledShape& shape) : shape_(shape) {}

  FATATTN_DEVICE int next() {
    if (item_ < 0) return item_ = blockIdx.x;
    if (!shape_.counter) return item_ += gridDim.x;
    wait_for_previous_kernel();
    int drawn = 0;
    if (lane_id() == 0) {
      if (item_ == blockIdx.x) open();
      drawn = int(atomicAdd(as_atomic(shape_.counter), 1) - kTag);
      if (drawn == shape_.items - 1) clear(shape_.counter);
    }
    return item_ = gridDim.x + uniform(drawn);
  }

 private:
  static constexpr uint64_t kTag = 0xffe3'ffc9'7fd0'0000;  // a NaN in every float

  FATATTN_DEVICE void open() const {
    const uint64_t word = load_relaxed(shape_.counter);
    if (word >> kCounterBits != kTag >> kCounterBits) compare_and_swap(shape_.counter, word, kTag);
  }

  const TiledShape& shape_;
  int item_ = -1;
};

template <class Config>
class Producer {
 public:
  FATATTN_DEVICE Producer(const WgmmaParams& params, int warp)
      : maps_(params),
        params_(params.tiled),
        warp_(warp),
        loads_values_(warp >= Config::kFeedWarps) {}

  FATATTN_DEVICE void run() {
    auto& header = Config::header();
    Dealer dealer(params_.shape);
    // A first item that depends on no array is found while the previous kernel finishes.
    if (params_.problem.has_varying_lengths()) wait_for_previous_kernel();
    const bool writes_rows = Config::kCanHandOver && warp_ >= 2 && params_.shape.hands_over_rows;
    for (RingPlace place, before{-1};; before = place, place.advance(kItemStages)) {
      TiledWork& work = header.work[place.stage];
      if (warp_ == 0) {
        header.items.wait_until_free(place);
        draw(dealer, work);
        header.items.filled[place.stage].arrive_as_warp();
      }
      header.items.wait_until_filled(place);
      const bool has_rows = uniform(work.rows) > 0;
      wait_for_previous_kernel();
      let_next_kernel_start();
      const RingPlace queries_before = last_queries_;
      if (has_rows && (Config::kGathers || warp_ >= 2)) load_queries(work);
      if (has_rows && (Config::kGathers || warp_ < 2)) load_tiles(work);
      if (before.stage >= 0) {
        if (writes_rows) write_rows(header.work[before.stage], queries_before);
        header.items.release(before);
      }
      if (!has_rows) break;
    }
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  static constexpr int kKeys = Config::kKeys;

  FATATTN_DEVICE auto& ring() const { return Config::header().tiles[loads_values_]; }
  FATATTN_DEVICE const Rows& cache() const {
    return loads_values_ ? params_.problem.v : params_.problem.k;
  }
  FATATTN_DEVICE int slabs() const {
    return (loads_values_ ? Config::kValueDim : Config::kDim) / kSlabChannels;
  }
  FATATTN_DEVICE SharedTile<kKeys> tile() const {
    return loads_values_ ? Config::values(place_.stage) : Config::keys(place_.stage);
  }

  FATATTN_DEVICE void draw(Dealer& dealer, TiledWork& work) const {
    for (bool is_done = false; !is_done;) {
      const int item = dealer.next();
      if (lane_id() == 0) {
        is_done = item >= params_.shape.items || work.find(params_, item);
        if (item >= params_.shape.items) work.rows = 0;
      }
      is_done = uniform(is_done);
    }
  }

  // Calls `action(row)` for each of this warp's runs of 32 rows.
  template <class Action>
  FATATTN_DEVICE void for_own_rows(Action action) const {
    constexpr int kRows = Config::kConsumerWarps * 16 / Config::kQueryWarps;
#pragma unroll 1
    for (int done = 0; done < kRows; done += kWarpSize)
      action(warp_ % Config::kQueryWarps * kRows + done);
  }

  FATATTN_DEVICE void load_queries(const TiledWork& work) {
    auto& header = Config::header();
    const int stage = queries_at_.stage;
    header.queries.wait_until_free(queries_at_);
    for_own_rows([&](int row) {
      stage_queries<kWarpSize, Config::kDim, Config::kIsBf16>(
          params_, work, row, Config::queries(stage, row), header.query_factors[stage] + row);
    });
    header.queries.filled[stage].arrive_when_stored_and_copied();
    last_queries_ = queries_at_;
    queries_at_.advance(Config::kQueryStages);
  }

  // This warp is the one to fill these rows next, so no other need wait for it.
  FATATTN_DEVICE void write_rows(const TiledWork& work, RingPlace place) const {
    Config::header().queries.freed[place.stage].wait(place.lap);
    for_own_rows([&](int row) {
      write_staged_rows<Config::kValueDim>(params_, work, row, Config::queries(place.stage, row));
    });
    __syncwarp();
  }

  FATATTN_DEVICE void load_tiles(const TiledWork& work) {
    TileWalk walk(params_, work);
    for (Step step; (step = walk.next()).exists; place_.advance(Config::kStages)) {
      if constexpr (Config::kGathers) {
        gather(work, step.tile);
      } else {
        copy(work, step.tile * kKeys);
      }
    }
  }

  FATATTN_DEVICE void gather(const TiledWork& work, int index) {
    constexpr int kWarps = Config::kFeedWarps;
    ring().wait_until_free(place_);
    Gather<kKeys, Config::kDim, Config::kIsBf16, kWarps>{params_, work,           cache(),
                                                         0,       warp_ % kWarps, kWarps}
        .into(tile(), index);
    ring().filled[place_.stage].arrive_when_stored_and_copied();
  }

  // Lane i finds the page of box i.
  FATATTN_DEVICE void copy(const TiledWork& work, int first_key) {
    const auto& [problem, split, shape] = params_;
    int token = work.request.first_key + first_key, outer = work.request.index;
    if (problem.page_table) {
      const int key = first_key + lane_id() * shape.box_keys;
      token = shape.page_size.remainder(key);
      outer = page_of(params_, work, nearest_usable(work, key));
    }
    // The map has one entry for an axis that is broadcast.
    const int head = uniform(cache().head_stride ? work.kv_head : 0);
    if (!cache().outer_stride) outer = 0;
    const bool has_stray_rows = uniform(
        loads_values_ && (first_key < work.keys.begin ||
                          (first_key + kKeys > work.keys.end && !shape.keys_end_with_array)));
    Barrier& landed = has_stray_rows ? Config::header().edge_landed : ring().filled[place_.stage];

    ring().wait_until_free(place_);
    if (is_elected()) arrive_expecting(landed, slabs() * SharedTile<kKeys>::kSlabBytes);
#pragma unroll 1
    for (int box = 0; box * shape.box_keys < kKeys; ++box) {
      const int box_token = __shfl_sync(kAllLanes, token, box),
                box_outer = __shfl_sync(kAllLanes, outer, box);
#pragma unroll
      for (int slab = 0; slab < Config::kDim / kSlabChannels; ++slab) {
        if (slab >= slabs() || !is_elected()) continue;
        copy_box(tile().data + slab * SharedTile<kKeys>::kSlabBytes +
                     box * shape.box_keys * kSlabRowBytes,
                 loads_values_ ? &maps_.v : &maps_.k, slab * kSlabChannels, box_token, head,
                 box_outer, landed);
      }
    }
    if (has_stray_rows) clear_stray_rows(work, first_key);
  }

  // Their weights are zero, but they may hold NaN.
  FATATTN_DEVICE void clear_stray_rows(const TiledWork& work, int first_key) {
    const int begin = work.keys.begin - first_key, end = work.keys.end - first_key;
    Config::header().edge_landed.wait(edge_lap_);
    edge_lap_ ^= 1;
#pragma unroll 4
    for (int first = 0; first < kKeys; first += 4) {
      const int row = first + lane_id() / 8;
#pragma unroll
      for (int slab = 0; slab < Config::kValueDim / kSlabChannels; ++slab) {
        store_shared_if(row < begin || row >= end, tile().at(row, lane_id() % 8, slab),
                        Words<16>{});
      }
    }
    fence_async_access();
    ring().filled[place_.stage].arrive_as_warp();
  }

  const WgmmaParams& maps_;
  const TiledParams& params_;
  const int warp_;
  const bool loads_values_;
  RingPlace place_, queries_at_, last_queries_;
  int edge_lap_ = 0;
};

}  // namespace fatattn::kernels::prefill
