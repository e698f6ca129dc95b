// A consumer warpgroup of the wgmma kernel, which owns 64 rows of each item.
//
// Consumers take turns at the tensor cores. In its turn, one scores a tile and adds up the values
// of the tile before. Its softmax starts while those are still being added, and goes on during the
// others' turns.
#pragma once

#include "fatkernels/ptx/tma.cuh"
#include "ops/attention/prefill/queries.cuh"
#include "ops/attention/prefill/rows.cuh"
#include "ops/attention/prefill/stages.cuh"

namespace fatattn::kernels::prefill {

template <class Traits>
class Consumer {
 public:
  // `warp` counts from the first consumer's.
  FK_DEVICE Consumer(const PrefillParams& params, int warp) : params_(params), warp_(warp) {}

  FK_DEVICE void run() {
    auto& header = Traits::header();
    if (Traits::kCuts && FK_RARELY(params_.config.places)) {
      by_register(header.scheduler).survey(params_, Traits::values(0).data, Team{});
      fence_async_access();
      header.surveyed.arrive();
    }
    if (group() == Traits::kConsumers - 1) pass_turn();
    for (;; ++item_) {
      const PipelineState place = Traits::item_place(item_);
      header.items.wait_until_full(place);
      const PrefillWork& work = header.work[place.stage];
      if (uniform(work.rows) == 0) return;
      if (FK_RARELY(Traits::is_cut(work))) open_combiner(work);
      if (Traits::kCuts && FK_RARELY(uniform(group() * kWarpgroupRows >= work.rows))) {
        stand_by(work);
      } else {
        take(work);
      }
      if (FK_RARELY(Traits::is_cut(work)))
        by_register(header.combiner).template combine<true>(params_, work, Team{});
      if (Traits::kCuts) item_ = uniform(work.number);  // so that it need not be kept in a register
      header.items.release(Traits::item_place(item_));
    }
  }

 private:
  static constexpr int kDim = Traits::kDim, kKeys = Traits::kKeys;
  static constexpr bool kIsBf16 = Traits::kIsBf16;
  using Tile = RowTile<kKeys, Traits::kValueDim, kIsBf16>;
  using Softmax = typename Tile::Softmax;
  using Scores = typename Tile::Scores;
  using Weights = typename Tile::Weights;

  struct Team {
    FK_DEVICE void sync() const { sync_at(1 + Traits::kConsumers, kWarpSize * warps()); }
    FK_DEVICE int warp() const { return fresh_warp_id() - kWarpgroupWarps; }
    FK_DEVICE int warps() const { return Traits::kConsumerWarps; }
  };

  // A mask may leave a part no tiles, and only the way through them folds.
  FK_DEVICE void open_combiner(const PrefillWork& work) const {
    const bool can_fold = !params_.problem.mask && work.first_tile < work.end_tile;
    if (Team{}.warp() == 0)
      by_register(Traits::header().combiner).open(params_, work, Traits::kConsumerWarps, can_fold);
    Team{}.sync();
  }

  // Bookkeeping stands between starting products and waiting for them, where it costs nothing.
  FK_DEVICE void take(const PrefillWork& work) {
    Tile tile;
    TileIterator iterator(params_, work);
    auto step = iterator.next<int>();
    receive_queries(work);
    if (FK_RARELY(!step.exists)) {
      release_sole_queries(true);
      return write<true>(work, tile, tile.finish(params_, work, first_row()));
    }
    Scores dots;
    Weights weights;
    start_dot(dots);
    pass_turn();
    tile.template start<Traits::kCuts, !Traits::kIsPlain>(params_, work, factors());
    const PlainTiles plain(params_, work, first_row(), 16);
    ParkingSchedule<kKeys, kIsBf16> parking(work);
    auto after = iterator.next<int>();
    const auto must_park = [&] { return !Traits::kIsPlain && parking.is_due(after.plain()); };
    wait_for_products<0>(dots);
    release(keys(), keys_at_);
    release_sole_queries(!after.exists);
    complete(dots);
    for (bool is_weighed = false; !is_weighed;) {
      if (FK_RARELY(must_park())) {
        tile.repark(params_, work, first_row(), Traits::header().parked_references + first_row(),
                    parking.take_turn(work, after.plain()));
      }
      tile.weigh(params_, work, first_row(), step.plain(), dots, weights);
      for (is_weighed = true; is_weighed && after.exists;) {
        start_dot(dots);
        start_sum(tile, weights);
        pass_turn();
        step = after;
        after = iterator.next<int>();
        is_weighed = try_weigh(plain.contain(step.plain()) && !must_park(), !after.exists, tile,
                               dots, weights);
      }
    }
    take_turn();
    start_sum(tile, weights);
    pass_turn();
    const bool folds = !Traits::kIsPaired && Traits::is_cut(work) &&
                       by_register(Traits::header().combiner).folds();
    if (FK_RARELY(folds)) {
      wait_for_products<0>(tile.output);
      tile.fold(params_, work, first_row());
    }
    const auto rows = tile.finish(params_, work, first_row(), folds);
    end_sum(tile);
    write(work, tile, rows);
  }

  // With no rows, it leaves the tensor cores to the others, and only keeps the barriers in step.
  FK_DEVICE void stand_by(const PrefillWork& work) {
    queries().wait_until_full(queries_at());
    queries().release(queries_at());
    TileIterator iterator(params_, work);
    if (!iterator.next().exists) return;
    take_turn();
    pass_turn();
#pragma unroll 1
    do {
      keys().wait_until_full(keys_at_);
      release(keys(), keys_at_);
      values().wait_until_full(values_at_);
      release(values(), values_at_);
      take_turn();
      pass_turn();
    } while (iterator.next().exists);
  }

  // With one stage, the next queries must start on their way as soon as these have been used.
  FK_DEVICE void release_sole_queries(bool are_done) {
    if (Traits::kQueryStages == 1 && are_done) queries().release(queries_at());
  }

  // With two, the results may take the place of the queries.
  template <bool kIsEmpty = false>
  FK_DEVICE void write(const PrefillWork& work, const Tile& tile, const OutputRows<kIsBf16>& rows) {
    if (Traits::kCanHandOver && params_.config.hands_over_rows && !Traits::is_cut(work)) {
      rows.write(tile.output,
                 SharedTile<kWarpgroupRows>{Traits::queries(queries_at().stage, first_row()).data,
                                            fresh_lane_id()});
    } else if constexpr (kIsEmpty) {
      rows.write_zeros(params_.problem, Traits::kValueDim);
    } else {
      tile.write(params_.problem, rows);
    }
    if (Traits::kQueryStages == 2) queries().release(queries_at());
  }

  // Ends both products. Until the second has ended, it still reads `weights`.
  FK_DEVICE bool try_weigh(bool is_plain, bool is_last, Tile& tile, Scores& dots,
                           Weights& weights) {
    const auto exponent = tile.softmax.exponent();
    wait_for_products<1>(dots);
    release(keys(), keys_at_);
    release_sole_queries(is_last);
    complete(dots);
    constexpr int kEarly = Traits::kEarlyKeys / 8;
    typename Softmax::Sums sums;
    Scores early;
    // Without a branch here, ptxas would move the next wait above these exponentials.
    if (is_plain) {
#pragma unroll
      for (int i = 0; i < kEarly; ++i) early[i] = Softmax::powers(dots, i, exponent, sums);
    }
    end_sum(tile);
    if (FK_RARELY(!is_plain)) return false;
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i)
      Softmax::round(i < kEarly ? early[i] : Softmax::powers(dots, i, exponent, sums), i, weights);
    const bool are_safe = __all_sync(kAllLanes, sums.are_safe());
    if (are_safe) tile.softmax.accept(sums);
    return are_safe;
  }

  // Adds the other block's share of the dot products. Both get the same bits.
  FK_DEVICE void complete(Scores& dots) {
    if constexpr (Traits::kIsPaired) {
      auto* mail = reinterpret_cast<float4*>(Traits::mailed_scores(warp_)) + fresh_lane_id();
      mailbox().wait_until_open(mail_phase_);
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) mailbox().send_if(true, mail + i * kWarpSize, dots[i]);
      mailbox().wait_until_full(mail_phase_);
      mail_phase_ ^= 1;
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) {
        const auto other = bit_cast<Accumulator>(float4(mail[i * kWarpSize]));
#pragma unroll
        for (int j = 0; j < 4; ++j) dots[i].value[j] += other.value[j];
      }
    }
    if (Traits::kCuts) Tile::cap(params_.problem, factors(), dots);
  }

  FK_DEVICE Mailbox& mailbox() const { return Traits::header().score_mailboxes[warp_]; }
  FK_DEVICE float* factors() const { return Traits::header().query_factors + first_row(); }
  FK_DEVICE int group() const { return warp_ / kWarpgroupWarps; }
  FK_DEVICE int first_row() const { return 16 * warp_; }
  FK_DEVICE PipelineState queries_at() const { return Traits::query_place(item_); }
  static FK_DEVICE auto& queries() { return Traits::header().queries; }
  static FK_DEVICE auto& keys() { return Traits::header().tiles[0]; }
  static FK_DEVICE auto& values() { return Traits::header().tiles[1]; }

  // Barrier 1 + i is consumer i's. Only the one before it arrives there.
  FK_DEVICE void take_turn() const { sync_at(1 + group(), 2 * kWarpgroupThreads); }
  FK_DEVICE void pass_turn() const {
    arrive_at(group() + 1 == Traits::kConsumers ? 1 : group() + 2, 2 * kWarpgroupThreads);
  }

  template <int kStages>
  static FK_DEVICE void release(Pipeline<kStages>& pipeline, PipelineState& place) {
    pipeline.release(place);
    place.advance(kStages);
  }

  FK_DEVICE void receive_queries(const PrefillWork& work) {
    queries().wait_until_full(queries_at());
    if (!Traits::kIsPlain && FK_RARELY(!params_.config.copies_queries)) {
      const int row = 16 * Team{}.warp();
      convert_queries<16, kDim, 1 + Traits::kIsPaired, kIsBf16>(
          params_, work, row, rank_in_pair(), Traits::queries(queries_at().stage, row),
          Traits::header().query_factors + row);
    }
    if (!Traits::kHoldsQueries) fence_async_access();
#pragma unroll
    for (int step = 0; step < kDim / 16 && Traits::kHoldsQueries; ++step)
      queries_[step] = Traits::queries(queries_at().stage, first_row()).a_operand(0, step);
  }

  template <bool kAdds>
  FK_DEVICE void start_dot_step(Scores& dots, int row, int step) const {
    const Descriptor keys = Descriptor::over_channels(Traits::keys(keys_at_.stage), step);
    if constexpr (Traits::kHoldsQueries) {
      wgmma<kIsBf16, kAdds, false>(dots, queries_[step], keys);
    } else {
      wgmma<kIsBf16, kAdds, false>(
          dots, Descriptor::over_channels(Traits::queries(queries_at().stage, row), step), keys);
    }
  }

  FK_DEVICE void start_dot(Scores& dots) const {
    // Left to itself, ptxas keeps a descriptor for each step, and with so many then spills.
    const int row = (kDim > 128 ? Team{}.warp() : warp_) / kWarpgroupWarps * kWarpgroupRows;
    if (Traits::kIsPaired) mailbox().open(Traits::kScoreBytes);
    keys().wait_until_full(keys_at_);
    take_turn();
    begin_products();
    start_dot_step<false>(dots, row, 0);
#pragma unroll
    for (int step = 1; step < kDim / 16; ++step) start_dot_step<true>(dots, row, step);
    commit_products();
  }

  FK_DEVICE void start_sum(Tile& tile, const Weights& weights) const {
    values().wait_until_full(values_at_);
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma_over_rows<kIsBf16>(tile.output, weights[step], Traits::values(values_at_.stage), step);
    }
    commit_products();
  }

  FK_DEVICE void end_sum(Tile& tile) {
    wait_for_products<0>(tile.output);
    release(values(), values_at_);
  }

  const PrefillParams& params_;
  const int warp_;
  uint32_t item_ = 0;
  int mail_phase_ = 0;
  PipelineState keys_at_, values_at_;
  Matrices queries_[kDim / 16];
};

}  // namespace fatattn::kernels::prefill
