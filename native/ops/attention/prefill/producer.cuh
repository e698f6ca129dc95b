// The producer warpgroup of the wgmma kernel. With TMA, one warp loads K, one V and two the
// queries. Otherwise two load K and two V, and all help with the queries. The first also draws the
// items.
#pragma once

#include "fatkernels/ptx/tma.cuh"
#include "ops/attention/prefill/gather.cuh"
#include "ops/attention/prefill/queries.cuh"
#include "ops/attention/prefill/stages.cuh"
#include "ops/attention/prefill/tile_iterator.cuh"

namespace fatattn::kernels::prefill {

template <class Traits>
class Producer {
 public:
  FK_DEVICE Producer(const WgmmaParams& params, int warp)
      : maps_(params), params_(params.common), warp_(warp) {}

  FK_DEVICE void run() {
    auto& header = Traits::header();
    // A first item that depends on no array is found while the previous kernel finishes.
    if (params_.problem.has_varying_lengths()) wait_for_previous_kernel();
    const bool writes_rows = Traits::kCanHandOver && warp_ >= 2 && params_.config.hands_over_rows;
    for (uint32_t item = 0;; ++item) {
      const PipelineState place = Traits::item_place(item);
      PrefillWork& work = header.work[place.stage];
      if (warp_ == 0) {
        header.items.wait_until_empty(place);
        by_register(header.scheduler)
            .template next<Traits::kCuts, Traits::kIsPaired>(
                params_, item == 0, work, [] { Traits::header().surveyed.wait(0); },
                &header.item_mailbox);
        if (lane_id() == 0) work.number = item;
        header.items.full[place.stage].arrive_as_warp();
      }
      header.items.wait_until_full(place);
      const bool has_rows = uniform(work.rows) > 0;
      wait_for_previous_kernel();
      let_next_kernel_start();
      if (has_rows && (Traits::kGathers || warp_ >= 2))
        load_queries(work, Traits::query_place(item));
      if (has_rows && (Traits::kGathers || warp_ < 2)) load_tiles(work);
      if (item > 0) {
        const PipelineState before = Traits::item_place(item - 1);
        if (writes_rows && !Traits::is_cut(header.work[before.stage]))
          write_rows(header.work[before.stage], Traits::query_place(item - 1));
        header.items.release(before);
      }
      if (uniform(work.rows) == 0) break;
    }
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  static constexpr int kKeys = Traits::kKeys;

  FK_DEVICE bool loads_values() const { return warp_ >= Traits::kLoaderWarps; }
  FK_DEVICE auto& pipeline() const { return Traits::header().tiles[loads_values()]; }
  FK_DEVICE const Rows& cache() const {
    return loads_values() ? params_.problem.v : params_.problem.k;
  }
  FK_DEVICE int slabs() const { return loads_values() ? Traits::kValueSlabs : Traits::kSlabs; }
  FK_DEVICE SharedTile<kKeys> tile() const {
    return loads_values() ? Traits::values(place_.stage) : Traits::keys(place_.stage);
  }

  // Calls `action(row)` for each of this warp's runs of 32 rows.
  template <class Action>
  FK_DEVICE void for_own_rows(Action action) const {
    constexpr int kRows = Traits::kConsumerWarps * 16 / Traits::kQueryWarps;
#pragma unroll 1
    for (int done = 0; done < kRows; done += kWarpSize)
      action(warp_ % Traits::kQueryWarps * kRows + done);
  }

  FK_DEVICE void load_queries(const PrefillWork& work, PipelineState place) {
    auto& header = Traits::header();
    const int stage = place.stage;
    header.queries.wait_until_empty(place);
    for_own_rows([&](int row) {
      copy_queries<kWarpSize, Traits::kDim>(params_, work, row, Traits::first_channel(),
                                            Traits::queries(stage, row));
    });
    header.queries.full[stage].arrive_when_stored_and_copied();
  }

  // This warp is the one to fill these rows next, so no other need wait for it.
  FK_DEVICE void write_rows(const PrefillWork& work, PipelineState place) const {
    Traits::header().queries.empty[place.stage].wait(place.phase);
    for_own_rows([&](int row) {
      write_staged_rows<Traits::kValueDim>(params_, work, row, Traits::queries(place.stage, row));
    });
    __syncwarp();
  }

  FK_DEVICE void load_tiles(const PrefillWork& work) {
    TileIterator iterator(params_, work);
    if constexpr (Traits::kGathers) {
      gather(work, iterator);
    } else {
      for (Step step; (step = iterator.next()).exists; place_.advance(Traits::kStages))
        copy(work, step.tile * kKeys);
    }
  }

  // The next tile's rows are found while this one's are on their way.
  FK_DEVICE void gather(const PrefillWork& work, TileIterator& iterator) {
    constexpr int kWarps = Traits::kLoaderWarps;
    using Rows = Gather<kKeys, Traits::kDim, Traits::kIsBf16, kWarps>;
    const PrefillConfig& config = params_.config;
#pragma unroll 1
    for (bool is_landing = false;; is_landing = true) {
      const Rows rows{params_,
                      work,
                      cache(),
                      loads_values() ? config.v : config.k,
                      Traits::first_channel(loads_values()),
                      warp_ % kWarps,
                      kWarps,
                      Traits::kIsPaired && loads_values() ? Traits::kValueDim : Traits::kDim};
      const Step step = iterator.next();
      typename Rows::Found found{};
      if (step.exists) found = rows.find(step.tile);
      if (is_landing) {
        wait_for_copies<0>();
        if (rows.converts()) rows.convert(tile());
        fence_async_access();
        pipeline().full[place_.stage].arrive();
        place_.advance(Traits::kStages);
      }
      if (!step.exists) return;
      pipeline().wait_until_empty(place_);
      rows.copy(tile(), found);
      commit_copies();
    }
  }

  // Lane i finds the page of box i.
  FK_DEVICE void copy(const PrefillWork& work, int first_key) {
    const auto& [problem, split, config] = params_;
    int token = work.request.first_key + first_key, outer = work.request.index;
    if (problem.page_table) {
      const int key = first_key + lane_id() * config.box_keys;
      token = config.page_size.remainder(key);
      outer = page_of(params_, work, nearest_usable(work, key));
    }
    // The map has one entry for an axis that is broadcast.
    const int head = uniform(cache().head_stride ? work.kv_head : 0);
    if (!cache().outer_stride) outer = 0;
    const bool has_stray_rows = uniform(
        loads_values() && (first_key < work.keys.begin ||
                           (first_key + kKeys > work.keys.end && !config.keys_end_with_array)));
    Barrier& landed = has_stray_rows ? Traits::header().edge_landed : pipeline().full[place_.stage];

    pipeline().wait_until_empty(place_);
    if (is_elected()) arrive_expecting(landed, slabs() * SharedTile<kKeys>::kSlabBytes);
#pragma unroll 1
    for (int box = 0; box * config.box_keys < kKeys; ++box) {
      const int box_token = __shfl_sync(kAllLanes, token, box),
                box_outer = __shfl_sync(kAllLanes, outer, box);
#pragma unroll
      for (int slab = 0; slab < Traits::kSlabs; ++slab) {
        if (slab >= slabs() || !is_elected()) continue;
        copy_box(tile().data + slab * SharedTile<kKeys>::kSlabBytes +
                     box * config.box_keys * kSlabRowBytes,
                 loads_values() ? &maps_.v : &maps_.k,
                 Traits::first_channel(loads_values()) + slab * kSlabChannels, box_token, head,
                 box_outer, landed);
      }
    }
    if (has_stray_rows) clear_stray_rows(work, first_key);
  }

  // Their weights are zero, but they may hold NaN.
  FK_DEVICE void clear_stray_rows(const PrefillWork& work, int first_key) {
    const int begin = work.keys.begin - first_key, end = work.keys.end - first_key;
    Traits::header().edge_landed.wait(edge_phase_);
    edge_phase_ ^= 1;
#pragma unroll 4
    for (int first = 0; first < kKeys; first += 4) {
      const int row = first + lane_id() / 8;
#pragma unroll
      for (int slab = 0; slab < Traits::kValueSlabs; ++slab) {
        store_shared_if(row < begin || row >= end, tile().at(row, lane_id() % 8, slab),
                        Words<16>{});
      }
    }
    fence_async_access();
    pipeline().full[place_.stage].arrive_as_warp();
  }

  const WgmmaParams& maps_;
  const PrefillParams& params_;
  const int warp_;
  PipelineState place_;
  int edge_phase_ = 0;
};

}  // namespace fatattn::kernels::prefill
