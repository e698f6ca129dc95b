// Prefill on mma.sync. A block takes an item at a time, and each warp 16 or 32 of its rows. There
// is one tile of K and one of V in shared memory: each is loaded while the other is used.
#include "fatkernels/ptx/variants.h"
#include "ops/attention/prefill/queries.cuh"
#include "ops/attention/prefill/run_rows.cuh"
#include "ops/attention/prefill/scheduler.cuh"
#include "ops/attention/prefill/warp_tiles.cuh"

namespace fatattn::kernels {

using namespace prefill;

// Shared memory is the work, V, K, each warp's queries, a factor and a parked reference for each
// row, and on Turing each warp's RunScratch.
template <int kVariant, bool kIsBf16>
class MmaWarp {
 public:
  static constexpr int kDim = kPrefillMmaVariants[kVariant].dim;
  static constexpr int kValueDim = kPrefillMmaVariants[kVariant].value_dim;
  static constexpr int kKeys = kPrefillMmaVariants[kVariant].keys;
  static constexpr int kRows = kPrefillMmaVariants[kVariant].unit_rows;
  static constexpr int kTiles = kRows / 16;

  using Tile = RowTile<kKeys, kValueDim, kIsBf16>;
  using Scores = typename Tile::Scores[kTiles];
  using Weights = typename Tile::Weights[kTiles];
  using Sums = typename Tile::Softmax::Sums[kTiles];

  FK_DEVICE MmaWarp(const PrefillParams& params, const PrefillWork& work)
      : params_(params), work_(work) {}

  FK_DEVICE void run() {
    if (params_.config.pads_keys) {
      clear_shared(keys().data, (kKeys + warp_count() * kRows) * row_bytes());
      __syncthreads();
    }
    copy_queries<kRows, kDim>(params_, work_, first_row(), 0, queries(warp()));
    if (FK_RARELY(!params_.config.copies_queries)) {
      convert_queries<kRows, kDim, 1, kIsBf16>(params_, work_, first_row(), 0, queries(warp()),
                                               factors());
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i) tiles_[i].start(params_, work_, factors() + 16 * i);
    WarpTiles own(PlainTiles(params_, work_, first_row(), kRows), end_of_own_tiles());
    if constexpr (kTakesRuns) allow_runs(own);

    TileIterator iterator(params_, work_);
    ParkingSchedule<kKeys, kIsBf16> parking(work_);
    Weights weights = {};
    bool has_weights = false;
    for (;;) {
      const Step step = iterator.next();
      load_during(step.exists, key_rows(), keys(), step, [&] {
        if (has_weights) accumulate(weights);
      });
      if (FK_RARELY(parking.is_due(step))) repark(parking.take_turn(work_, step));
      if (!step.exists) break;
      meet(key_rows(), keys());
      load_during(true, value_rows(), values(), step, [&] {
        has_weights = own.sees(step);
        if (has_weights) {
          weigh(step, own, weights);
        } else {
          memset(weights, 0, sizeof weights);  // so that they take no registers while scoring
        }
      });
      meet(value_rows(), values());
      if constexpr (kTakesRuns) take_run(own, parking.edge(), iterator, weights, has_weights);
    }
    commit_copies();
    wait_for_copies<0>();
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      tiles_[i].write(params_.problem, tiles_[i].finish(params_, work_, first_row() + 16 * i));
  }

 private:
  static constexpr bool kIsWide = kDim == kWideDim;
  static constexpr bool kIsCrowded = kTiles == 2 && (kDim == 128 || (kDim == 192 && kArch < 90));

  static constexpr bool kTakesRuns = kVariant >= kFirstTuringVariant;

  using KeyRun = RunRows<kKeys, kDim, kIsBf16, kFewestPrefillWarps>;
  using ValueRun = RunRows<kKeys, kValueDim, kIsBf16, kFewestPrefillWarps>;

  // The longest tiles leave no register for it.
  FK_DEVICE int warp() const { return kKeys > 64 ? warp_id() : warp_; }
  static FK_DEVICE int loading_warps() {
    return kKeys <= 8 * kFewestPrefillWarps ? kFewestPrefillWarps : warp_count();
  }
  FK_DEVICE int first_row() const { return warp() * kRows; }
  FK_DEVICE int slabs() const {
    return ceil_div(kIsWide ? params_.problem.dim() : kDim, kSlabChannels);
  }
  FK_DEVICE int row_bytes() const { return slabs() * kSlabRowBytes; }

  FK_DEVICE SharedTile<kKeys> values() const { return {shared_at(kPrefillMmaHeaderBytes)}; }
  FK_DEVICE SharedTile<kKeys> keys() const { return {values().data + 2 * kKeys * kValueDim}; }
  FK_DEVICE SharedTile<kRows> queries(int warp) const {
    return {keys().data + (kKeys + warp * kRows) * row_bytes()};
  }
  FK_DEVICE float* factors() const {
    return reinterpret_cast<float*>(queries(warp_count()).data) + 2 * first_row();
  }
  FK_DEVICE float* references() const { return factors() + kRows; }
  FK_DEVICE RunScratch<kRows>& run_scratch() const {
    static_assert(sizeof(RunScratch<kRows>) == run_scratch_bytes(kRows));
    return reinterpret_cast<RunScratch<kRows>*>(queries(warp_count()).data +
                                                8 * kRows * warp_count())[warp()];
  }

  FK_DEVICE Gather<kKeys, kDim, kIsBf16, kFewestPrefillWarps> key_rows() const {
    return {params_, work_, params_.problem.k, params_.config.k, 0, warp(), loading_warps()};
  }
  FK_DEVICE Gather<kKeys, kValueDim, kIsBf16, kFewestPrefillWarps> value_rows() const {
    const int first_channel = kIsWide ? work_.first_channel : 0;
    return {params_,       work_,  params_.problem.v, params_.config.v,
            first_channel, warp(), loading_warps()};
  }

  // Turing overlaps the two through registers, of which the wide variants have none to spare.
  template <class Rows, class Work>
  static FK_DEVICE void load_during(bool is_wanted, const Rows& rows, SharedTile<kKeys> tile,
                                    Step step, Work work) {
    if constexpr (kArch < 80 && !kIsWide) {
      typename Rows::Fetched fetched = {};
      if (is_wanted) fetched = rows.fetch(tile, rows.find(step.tile));
      work();
      if (is_wanted) rows.place(tile, fetched);
    } else {
      if (is_wanted) rows.copy(tile, rows.find(step.tile));
      work();
    }
  }

  // After this, the tile that was loading is whole, and the one that was in use is free.
  template <class Rows>
  static FK_DEVICE void meet(const Rows& rows, SharedTile<kKeys> tile) {
    commit_copies();
    wait_for_copies<0>();
    if (FK_RARELY(rows.converts())) rows.convert(tile);
    __syncthreads();
  }

  FK_DEVICE void allow_runs(WarpTiles& own) const {
    const PlainTiles plain(params_, work_, 0, warp_count() * kRows);
    const bool may_run =
        (params_.problem.softcap == 0) & KeyRun::suit(key_rows()) & ValueRun::suit(value_rows());
    own.allow_runs(fk::max(plain.first(), work_.first_tile), may_run ? plain.end() : 0);
  }

  // The main loop without its rare cases, and with the same bits. A tile that needs a higher
  // reference ends the run, and is left to the main loop.
  FK_DEVICE void take_run(const WarpTiles& own, int parking_edge, TileIterator& iterator,
                          Weights& weights, bool& has_weights) {
    const int top = iterator.tile() - 1;
    const int plain = own.run_from(top, parking_edge);
    if (plain <= 0) return;
    const int count = fk::min(plain, iterator.unaltered_tiles());
    if (count <= 0) return;
    const bool has_rows = own.sees({top, false, true});
    const int last = iterator.skip(count);
    const int lane = fresh_lane_id();
    RunScratch<kRows>& scratch = run_scratch();
    const KeyRun key_run(key_rows(), last, lane, scratch.keys);
    const ValueRun value_run(value_rows(), last, lane, scratch.values);
    const auto restore_softmax = [&] {
#pragma unroll
      for (int i = 0; i < kTiles; ++i) tiles_[i].softmax.restore(scratch.softmax[i][lane / 4]);
    };
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      if (lane % 4 == 0) scratch.softmax[i][lane / 4] = tiles_[i].softmax.saved();
    __syncwarp();
    // Each load is issued before a barrier, or ptxas would put it off to save registers.
    typename KeyRun::Fetched fetched = {};
    int left = count;
    key_run.fetch(left - 1, fetched);
    bool has_failed;
#pragma unroll 1
    do {
      if (has_weights) accumulate(weights);
      key_run.place(keys(), fetched);
      value_run.fetch(left - 1, fetched);
      __syncthreads();
      Scores dots;
      Sums sums;
      dot(dots);
      restore_softmax();
      const bool are_safe = try_to_weigh(dots, weights, sums);
      value_run.place(values(), fetched);
      key_run.fetch(fk::max(left - 2, 0), fetched);
      has_failed = sync_and_any(!are_safe & has_rows);
      has_weights = has_rows & !has_failed;
      if (has_weights) accept(sums);
      left -= !has_failed;
    } while (left > 0 && !has_failed);
    restore_softmax();
    iterator.skip(-left);
  }

  FK_DEVICE void repark(ParkingTurn turn) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      tiles_[i].repark(params_, work_, first_row() + 16 * i, references() + 16 * i, turn);
  }

  FK_DEVICE int end_of_own_tiles() const {
    const int32_t query = work_.row(params_.config, first_row() + kRows - 1).query;
    const int32_t end = params_.problem.visible(work_.request, query, query).end;
    return uniform(first_row() < work_.rows ? ceil_div(end, kKeys) : 0);
  }

  FK_DEVICE void dot(Scores& dots) const {
    int lane = fresh_lane_id();
    memset(dots, 0, sizeof dots);
#pragma unroll kIsWide ? 1 : kDim / kSlabChannels
    for (int slab = 0; slab < slabs(); ++slab) {
      // The first slab's addresses would not all stay in registers.
      if (kIsCrowded && slab > 0) lane = fresh_lane_id();
      const SharedTile<kRows> q{queries(warp()).data + slab * SharedTile<kRows>::kSlabBytes, lane};
      const SharedTile<kKeys> k{keys().data + slab * SharedTile<kKeys>::kSlabBytes, lane};
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        Matrices rows[kTiles];
#pragma unroll
        for (int i = 0; i < kTiles; ++i) rows[i] = q.a_operand(i, step);
#pragma unroll
        for (int key = 0; key < kKeys / 16; ++key) {
          const Matrices columns = k.b_operands_by_rows(key, step);
#pragma unroll
          for (int i = 0; i < kTiles; ++i) mma_wide<kIsBf16>(dots[i] + 2 * key, rows[i], columns);
        }
      }
    }
  }

  // Against the references as they stand. False if those are too low for this lane.
  FK_DEVICE bool try_to_weigh(const Scores& dots, Weights& weights, Sums& sums) const {
    bool are_safe = true;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      sums[i] = Tile::Softmax::weigh(dots[i], tiles_[i].softmax.exponent(), weights[i]);
      are_safe &= sums[i].are_safe();
    }
    return are_safe;
  }

  FK_DEVICE void accept(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) tiles_[i].softmax.accept(sums[i]);
  }

  // A failed try takes the products again: there are no registers to keep them in.
  FK_DEVICE void weigh(Step step, WarpTiles& own, Weights& weights) {
    // Turing has no register for the flag, and later cards none for a change of `own`.
    bool is_plain = own.is_plain(step);
    Scores dots;
#pragma unroll 1
    for (;; is_plain = false) {
      dot(dots);
      // With a branch for each tile, ptxas would spill before sm_90.
      if (FK_RARELY(params_.problem.softcap != 0)) {
#pragma unroll
        for (int i = 0; i < kTiles; ++i) Tile::cap(params_.problem, factors() + 16 * i, dots[i]);
      }
      if (FK_RARELY(!(kArch < 80 ? own.is_plain(step) : is_plain))) break;
      Sums sums;
      if (FK_RARELY(!__all_sync(kAllLanes, try_to_weigh(dots, weights, sums)))) {
        if (kArch < 80) own.exclude(step);
        continue;
      }
      return accept(sums);
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      tiles_[i].weigh(params_, work_, first_row() + 16 * i, step, dots[i], weights[i]);
  }

  FK_DEVICE void accumulate(const Weights& weights) {
    const SharedTile<kKeys> v{values().data, fresh_lane_id()};
#pragma unroll
    for (int key = 0; key < kKeys / 16; ++key) {
#pragma unroll
      for (int channel = 0; channel < kValueDim / 16; ++channel) {
        const Matrices columns = v.b_operands_by_channels(key, channel);
#pragma unroll
        for (int i = 0; i < kTiles; ++i)
          mma_wide<kIsBf16>(tiles_[i].output + 2 * channel, weights[i][key], columns);
      }
    }
  }

  const PrefillParams& params_;
  const PrefillWork& work_;
  const int warp_ = warp_id();
  Tile tiles_[kTiles];
};

struct MmaHeader {
  PrefillWork work;
  Scheduler scheduler;
  PartCombiner combiner;
};
static_assert(sizeof(MmaHeader) <= kPrefillMmaHeaderBytes);

template <int kVariant, bool kIsBf16>
FK_DEVICE void take_items(const PrefillParams& params) {
  auto& [work, scheduler, combiner] = *reinterpret_cast<MmaHeader*>(shared_at(0));
  if (is_needless(params.config)) return;
  if (threadIdx.x == 0) work.rows = -1;  // before the first
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (params.config.places)
    scheduler.survey(params, shared_at(kPrefillMmaHeaderBytes), WholeBlock{});
#pragma unroll 1
  for (;;) {
    __syncthreads();
    if (fresh_warp_id() == 0) {
      const bool is_first = uniform(work.rows) < 0;
      __syncwarp();
      scheduler.next<true>(params, is_first, work, [] {});
    }
    __syncthreads();
    if (uniform(work.rows) == 0) return;
    if (FK_RARELY(uniform(threadIdx.x == 0 && !work.is_whole())))
      combiner.open(params, work, warp_count());
    MmaWarp<kVariant, kIsBf16>(params, work).run();
    if (FK_RARELY(uniform(!work.is_whole()))) combiner.combine<false>(params, work, WholeBlock{});
  }
}

template <int kVariant>
constexpr bool kIsBuilt = is_built_for(kVariant, kArch < 80);

template <int kVariant, bool kIsBf16>
__global__ void __launch_bounds__(kMostPrefillWarps* kWarpSize, 1)
    prefill_mma(const FK_GRID_CONSTANT PrefillParams params) {
  if constexpr (kIsBuilt<kVariant> && (kArch >= 80 || !kIsBf16)) {
    take_items<kVariant, kIsBf16>(params);
  } else {
    __trap();
  }
}

FK_GROUP(prefill_mma) {
  return numbered_variants<2 * std::extent_v<decltype(kPrefillMmaVariants)>>(
      [](auto index) { return prefill_mma<index / 2, index % 2>; });
}

}  // namespace fatattn::kernels
