// A consumer warpgroup of the wgmma kernel, which owns 64 rows of each item.
//
// Consumers take turns at the tensor cores. In its turn, one scores a tile and adds up the values
// of the tile before; it then does its softmax during the others' turns.
#pragma once

#include "device/tma.cuh"
#include "kernels/prefill/queries.cuh"
#include "kernels/prefill/rows.cuh"
#include "kernels/prefill/stages.cuh"

namespace fatattn::kernels::prefill {

template <class Config>
class Consumer {
 public:
  // `warp` counts from the first consumer's.
  FATATTN_DEVICE Consumer(const TiledParams& params, int warp) : params_(params), warp_(warp) {}

  FATATTN_DEVICE void run() {
    auto& header = Config::header();
    if (group() == Config::kConsumers - 1) pass_turn();
    RingPlace place;
    for (bool has_item = stage_next(place); has_item;) {
      const RingPlace own = place;
      place.advance(kItemStages);
      has_item = take(header.work[own.stage], place);
      header.items.release(own);
    }
  }

 private:
  static constexpr int kDim = Config::kDim, kKeys = Config::kKeys;
  static constexpr bool kIsBf16 = Config::kIsBf16;
  using Tile = RowTile<kKeys, Config::kValueDim, kIsBf16>;
  using Scores = typename Tile::Scores;
  using Weights = typename Tile::Weights;

  // Returns whether there is an item at `next`.
  FATATTN_DEVICE bool take(const TiledWork& work, RingPlace next) {
    Tile tile;
    Scores dots;
    Weights weights;
    const PlainTiles plain(params_, work, first_row(), 16);
    TileWalk walk(params_, work);
    Step step = walk.next(), after;
    const bool has_keys = step.exists;
    receive_queries();
    tile.start(params_, work, factors());
    if (has_keys) {
      wait_for_tile(keys(), keys_at_);
      take_turn();
      start_dot(dots);
      pass_turn();
      after = walk.next();
      wait_for_products<0>(dots);
      release_tile(keys(), keys_at_);
      for (bool is_plain = false;;) {
        weigh(work, step, is_plain, tile, dots, weights);
        if (!after.exists) break;
        wait_for_tile(keys(), keys_at_);
        wait_for_tile(values(), values_at_);
        take_turn();
        start_dot(dots);
        start_sum(tile, weights);
        pass_turn();
        step = after;
        after = walk.next();
        is_plain = plain.contain(step);
        wait_for_products<1>(dots);
        release_tile(keys(), keys_at_);
        wait_for_products<0>(tile.output);
        release_tile(values(), values_at_);
      }
    }
    const bool has_next = stage_next(next);
    if (has_keys) {
      wait_for_tile(values(), values_at_);
      take_turn();
      start_sum(tile, weights);
      pass_turn();
      wait_for_products<0>(tile.output);
      release_tile(values(), values_at_);
    }
    tile.write(params_, work, first_row());
    return has_next;
  }

  FATATTN_DEVICE void weigh(const TiledWork& work, Step step, bool is_plain, Tile& tile,
                            Scores& dots, Weights& weights) const {
    if (!FATATTN_RARELY(!is_plain)) {
      const auto sums = tile.softmax.try_weigh(dots, weights);
      if (!FATATTN_RARELY(!__all_sync(kAllLanes, sums.are_safe()))) return tile.softmax.accept(sums);
    }
    tile.weigh(params_, work, first_row(), step, dots, weights);
  }

  FATATTN_DEVICE int group() const { return warp_ / kWarpgroupWarps; }
  FATATTN_DEVICE int first_row() const { return 16 * warp_; }
  FATATTN_DEVICE float* factors() const { return Config::header().query_factors + first_row(); }
  static FATATTN_DEVICE auto& keys() { return Config::header().tiles[0]; }
  static FATATTN_DEVICE auto& values() { return Config::header().tiles[1]; }

  FATATTN_DEVICE SharedTile<kWarpgroupRows> own_queries() const {
    return {Config::queries(group()).data + first_row() % kWarpgroupRows * kSlabRowBytes};
  }

  // Barrier 1 + i is consumer i's. Only the one before it arrives there.
  FATATTN_DEVICE void take_turn() const {
    sync_at(1 + group(), 2 * kWarpgroupThreads);
    begin_products();
  }
  FATATTN_DEVICE void pass_turn() const {
    arrive_at(group() + 1 == Config::kConsumers ? 1 : group() + 2, 2 * kWarpgroupThreads);
  }

  static FATATTN_DEVICE void wait_for_tile(Ring<Config::kStages>& ring, RingPlace place) {
    ring.wait_until_filled(place);
    if (Config::kGathers) fence_async_access();
  }
  static FATATTN_DEVICE void release_tile(Ring<Config::kStages>& ring, RingPlace& place) {
    ring.release(place);
    place.advance(Config::kStages);
  }

  // The next item's queries travel while this one's last values are summed and its rows written.
  FATATTN_DEVICE bool stage_next(RingPlace place) const {
    Config::header().items.wait_until_filled(place);
    const TiledWork& work = Config::header().work[place.stage];
    if (uniform(work.rows) == 0) return false;
    stage_queries<16, kDim, kIsBf16>(params_, work, first_row(), own_queries(), factors());
    commit_copies();
    return true;
  }

  FATATTN_DEVICE void receive_queries() {
    wait_for_copies<0>();
    if (!Config::kHoldsQueries) fence_async_access();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kDim / 16 && Config::kHoldsQueries; ++step) queries_[step] = own_queries().a_operand(0, step);
  }

  template <bool kAdds>
  FATATTN_DEVICE void start_dot_step(Scores& dots, int step) const {
    const Descriptor keys = Descriptor::over_channels(Config::keys(keys_at_.stage), step);
    if constexpr (Config::kHoldsQueries) {
      wgmma<kIsBf16, kAdds, false>(dots, queries_[step], keys);
    } else {
      wgmma<kIsBf16, kAdds, false>(dots, Descriptor::over_channels(Config::queries(group()), step), keys);
    }
  }

  FATATTN_DEVICE void start_dot(Scores& dots) const {
    start_dot_step<false>(dots, 0);
#pragma unroll
    for (int step = 1; step < kDim / 16; ++step) start_dot_step<true>(dots, step);
    commit_products();
  }

  FATATTN_DEVICE void start_sum(Tile& tile, const Weights& weights) const {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma<kIsBf16, true, true>(tile.output, weights[step], Descriptor::over_rows(Config::values(values_at_.stage), step));
    }
    commit_products();
  }

  const TiledParams& params_;
  const int warp_;
  RingPlace keys_at_, values_at_;
  Matrices queries_[kDim / 16];
};

}  // namespace fatattn::kernels::prefill
