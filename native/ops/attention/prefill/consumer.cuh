// A consumer warpgroup of the wgmma kernel, which owns 64 rows of each item.
//
// Consumers take turns at the tensor cores. In its turn, one scores a tile and adds up the values
// of the tile before. Its softmax starts while those are still being added, and goes on during the
// others' turns.
#pragma once

#include "fatkernels/ptx/tma.cuh"
#include "ops/attention/prefill/rows.cuh"
#include "ops/attention/prefill/stages.cuh"

namespace fatattn::kernels::prefill {

template <class Config>
class Consumer {
 public:
  // `warp` counts from the first consumer's.
  FATATTN_DEVICE Consumer(const TiledParams& params, int warp) : params_(params), warp_(warp) {}

  FATATTN_DEVICE void run() {
    auto& header = Config::header();
    if (group() == Config::kConsumers - 1) pass_turn();
    for (RingPlace place;; place.advance(kItemStages)) {
      header.items.wait_until_filled(place);
      const TiledWork& work = header.work[place.stage];
      if (uniform(work.rows) == 0) return;
      take(work);
      header.items.release(place);
    }
  }

 private:
  static constexpr int kDim = Config::kDim, kKeys = Config::kKeys;
  static constexpr bool kIsBf16 = Config::kIsBf16;
  using Tile = RowTile<kKeys, Config::kValueDim, kIsBf16>;
  using Softmax = typename Tile::Softmax;
  using Scores = typename Tile::Scores;
  using Weights = typename Tile::Weights;

  // Bookkeeping stands between starting products and waiting for them, where it costs nothing.
  FATATTN_DEVICE void take(const TiledWork& work) {
    Tile tile;
    TileWalk walk(params_, work);
    Step step = walk.next();
    receive_queries();
    if (FATATTN_RARELY(!step.exists)) {
      release_sole_queries(true);
      return write(tile, tile.finish(params_, work, first_row()));
    }
    Scores dots;
    Weights weights;
    start_dot(dots);
    pass_turn();
    tile.start(params_, work, Config::header().query_factors[queries_at_.stage] + first_row());
    const PlainTiles plain(params_, work, first_row(), 16);
    ParkingSchedule<kKeys, kIsBf16> parking(work);
    Step after = walk.next();
    wait_for_products<0>(dots);
    release(keys(), keys_at_);
    release_sole_queries(!after.exists);
    for (bool is_weighed = false; !is_weighed;) {
      if (FATATTN_RARELY(parking.is_due(after))) {
        tile.repark(params_, work, first_row(), Config::header().parked_references + first_row(),
                    parking.take_turn(work, after));
      }
      tile.weigh(params_, work, first_row(), step, dots, weights);
      for (is_weighed = true; is_weighed && after.exists;) {
        start_dot(dots);
        start_sum(tile, weights);
        pass_turn();
        step = after;
        after = walk.next();
        is_weighed = try_weigh(plain.contain(step) && !parking.is_due(after), !after.exists, tile,
                               dots, weights);
      }
    }
    take_turn();
    start_sum(tile, weights);
    pass_turn();
    const auto rows = tile.finish(params_, work, first_row());
    end_sum(tile);
    write(tile, rows);
  }

  // With one stage, the next queries must start on their way as soon as these have been used.
  FATATTN_DEVICE void release_sole_queries(bool are_done) {
    if (Config::kQueryStages == 1 && are_done) release(queries(), queries_at_);
  }

  // With two, the results may take the place of the queries.
  FATATTN_DEVICE void write(const Tile& tile, const OutputRows<kIsBf16>& rows) {
    if (Config::kCanHandOver && params_.shape.hands_over_rows) {
      rows.write(tile.output, Config::queries(queries_at_.stage, first_row()));
    } else {
      rows.write(params_.problem, tile.output);
    }
    if (Config::kQueryStages == 2) release(queries(), queries_at_);
  }

  // Ends both products. Until the second has ended, it still reads `weights`.
  FATATTN_DEVICE bool try_weigh(bool is_plain, bool is_last, Tile& tile, Scores& dots,
                                Weights& weights) {
    const auto exponent = tile.softmax.exponent();
    wait_for_products<1>(dots);
    release(keys(), keys_at_);
    release_sole_queries(is_last);
    constexpr int kEarly = Config::kEarlyKeys / 8;
    typename Softmax::Sums sums;
    Scores early;
    // Without a branch here, ptxas would move the next wait above these exponentials.
    if (is_plain) {
#pragma unroll
      for (int i = 0; i < kEarly; ++i) early[i] = Softmax::powers(dots, i, exponent, sums);
    }
    end_sum(tile);
    if (FATATTN_RARELY(!is_plain)) return false;
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i)
      Softmax::round(i < kEarly ? early[i] : Softmax::powers(dots, i, exponent, sums), i, weights);
    const bool are_safe = __all_sync(kAllLanes, sums.are_safe());
    if (are_safe) tile.softmax.accept(sums);
    return are_safe;
  }

  FATATTN_DEVICE int group() const { return warp_ / kWarpgroupWarps; }
  FATATTN_DEVICE int first_row() const { return 16 * warp_; }
  static FATATTN_DEVICE auto& queries() { return Config::header().queries; }
  static FATATTN_DEVICE auto& keys() { return Config::header().tiles[0]; }
  static FATATTN_DEVICE auto& values() { return Config::header().tiles[1]; }

  // Barrier 1 + i is consumer i's. Only the one before it arrives there.
  FATATTN_DEVICE void take_turn() const { sync_at(1 + group(), 2 * kWarpgroupThreads); }
  FATATTN_DEVICE void pass_turn() const {
    arrive_at(group() + 1 == Config::kConsumers ? 1 : group() + 2, 2 * kWarpgroupThreads);
  }

  static FATATTN_DEVICE void wait_for_tile(Ring<Config::kStages>& ring, RingPlace place) {
    ring.wait_until_filled(place);
    if (Config::kGathers) fence_async_access();
  }
  template <int kStages>
  static FATATTN_DEVICE void release(Ring<kStages>& ring, RingPlace& place) {
    ring.release(place);
    place.advance(kStages);
  }

  FATATTN_DEVICE void receive_queries() {
    queries().wait_until_filled(queries_at_);
    if (!Config::kHoldsQueries) fence_async_access();
#pragma unroll
    for (int step = 0; step < kDim / 16 && Config::kHoldsQueries; ++step)
      queries_[step] = Config::queries(queries_at_.stage, first_row()).a_operand(0, step);
  }

  template <bool kAdds>
  FATATTN_DEVICE void start_dot_step(Scores& dots, int step) const {
    const Descriptor keys = Descriptor::over_channels(Config::keys(keys_at_.stage), step);
    if constexpr (Config::kHoldsQueries) {
      wgmma<kIsBf16, kAdds, false>(dots, queries_[step], keys);
    } else {
      wgmma<kIsBf16, kAdds, false>(
          dots,
          Descriptor::over_channels(Config::queries(queries_at_.stage, group() * kWarpgroupRows),
                                    step),
          keys);
    }
  }

  FATATTN_DEVICE void start_dot(Scores& dots) const {
    wait_for_tile(keys(), keys_at_);
    take_turn();
    begin_products();
    start_dot_step<false>(dots, 0);
#pragma unroll
    for (int step = 1; step < kDim / 16; ++step) start_dot_step<true>(dots, step);
    commit_products();
  }

  FATATTN_DEVICE void start_sum(Tile& tile, const Weights& weights) const {
    wait_for_tile(values(), values_at_);
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma<kIsBf16, true, true>(tile.output, weights[step],
                                 Descriptor::over_rows(Config::values(values_at_.stage), step));
    }
    commit_products();
  }

  FATATTN_DEVICE void end_sum(Tile& tile) {
    wait_for_products<0>(tile.output);
    release(values(), values_at_);
  }

  const TiledParams& params_;
  const int warp_;
  RingPlace queries_at_, keys_at_, values_at_;
  Matrices queries_[kDim / 16];
};

}  // namespace fatattn::kernels::prefill
