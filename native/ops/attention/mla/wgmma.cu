// MLA on Hopper, for 64 rows. One warpgroup holds the queries in registers, scores each tile and
// does the softmax. Two more each hold half of the output, add up the values, and load the tiles.
//
// A segment passes through the pipeline as the two halves of its queries, and then its tiles. A
// tile's weights take the place of its rope channels.
#include "fatkernels/ptx/tma.cuh"
#include "fatkernels/ptx/variants.h"
#include "fatkernels/ptx/wgmma.cuh"
#include "ops/attention/mla/loader.cuh"
#include "ops/attention/mla/rows.cuh"

namespace fatattn::kernels {

using namespace mla;

constexpr int kKeys = kMlaWgmmaKeys, kStages = kMlaWgmmaStages;
constexpr int kAdderThreads = 2 * kWarpgroupThreads;
constexpr int kLoaderThreads = 4 * kKeys;  // among the adders: eight to a row, in two passes
constexpr int kQueryEntries = 2, kQuerySlabs = kLatentSlabs / kQueryEntries;
enum NamedBarrier { kScorers = 1, kAdders, kAimed };

struct WgmmaHeader {
  MlaBlock block;
  Barrier full[kStages], converted[kStages], weighed[kStages], all_came;
  float2 shrink[kStages][kMlaWgmmaRows / 2];  // rows g and g + 8 of each warp
  float2 shrunk[kMlaWgmmaRows];  // the same for each adder's parked sums, since parking
};
static_assert(sizeof(WgmmaHeader) <= 2048);

FK_DEVICE WgmmaHeader& header() { return *reinterpret_cast<WgmmaHeader*>(shared_at(0)); }
FK_DEVICE SharedTile<kMlaWgmmaRows> rope_queries() { return {shared_at(2048)}; }
FK_DEVICE SharedTile<kKeys> tile(PipelineState place) {
  return {shared_at(kMlaWgmmaHeaderBytes + place.stage * kKeys * kLatentRowBytes)};
}
FK_DEVICE SharedTile<kMlaWgmmaRows> query_half(PipelineState place) { return {tile(place).data}; }
FK_DEVICE char* weights_of(PipelineState place, int step) {
  return rope_slab(tile(place)).data + step * kMlaWgmmaRows * 32;
}
FK_DEVICE float2& shrink_factors(PipelineState place) {
  return header().shrink[place.stage][threadIdx.x % kWarpgroupThreads / 4];
}

// At a segment's end, where each thread's rows go.
template <bool kIsBf16>
struct Aim {
  OutputRows<kIsBf16> rows;
  Fold folds[2];
};
template <bool kIsBf16>
FK_DEVICE Aim<kIsBf16>& aim_of(int thread) {
  static_assert(kWarpgroupThreads * sizeof(Aim<kIsBf16>) <= 2 * kMlaWgmmaRows * kRopeDim);
  return reinterpret_cast<Aim<kIsBf16>*>(rope_queries().data)[thread];
}

// The two roles may not share a __syncthreads. With a numbered barrier here, racecheck reports
// hazards across it.
struct BothRoles : WholeBlock {
  FK_DEVICE void sync() const { header().all_came.arrive_and_wait(); }
};

FK_DEVICE int tile_count() {
  const KeyRange<int32_t> keys = header().block.keys();
  return uniform(ceil_div(fk::max(keys.end - keys.begin, 0), kKeys));
}

template <bool kIsBf16>
class Scorer {
 public:
  FK_DEVICE explicit Scorer(const MlaParams& params) : params_(params) {}

  FK_DEVICE void attend() {
    MlaBlock& block = header().block;
    const int tiles = tile_count(), first_key = uniform(block.keys().begin), warp = warp_id();
    block.open_combiner(tiles > 0);  // the scorers sync in every tile, and so learn the outcome
    Rows rows;
    rows.start(params_);
    const int32_t plain_end =
        uniform(Rows::has_factors(params_, block, 16 * warp) ? 0 : block.plain_end);
    if (tiles > 0) {
      Matrices queries[kLatentDim / 16];
      take_queries(queries);
#pragma unroll 1
      for (int index = 0; index < tiles; ++index) {
        typename Rows::Scores dots;
        typename Rows::Weights weights;
        hand_over_and_dot(queries, dots);
        const int key = first_key + index * kKeys;
        float2 shrink{1, 1};
        rows.weigh(
            params_, block, [warp] { return 16 * warp; }, key,
            index > 0 && key + kKeys <= plain_end, dots, weights,
            [&](int row, float factor) { (row ? shrink.y : shrink.x) = factor; });
        if (fragment_column() == 0) shrink_factors(place_) = shrink;
        store(weights);
      }
      fence_async_access();
      hand_over();
    }
    Aim<kIsBf16>& aim = aim_of<kIsBf16>(threadIdx.x);
    const bool folds = uniform(block.folds);
    if (FK_RARELY(folds)) rows.fold(params_, block, 16 * warp, aim.folds);
    aim.rows = rows.finish(params_, block, 16 * warp, 0, folds);
    arrive_at(kAimed, kMlaWgmmaThreads);
  }

 private:
  using Rows = RowTile<kKeys, kIsBf16>;

  FK_DEVICE void take_queries(Matrices (&queries)[kLatentDim / 16]) {
    const int warp = warp_id();
#pragma unroll
    for (int entry = 0; entry < kQueryEntries; ++entry) {
      if (entry > 0) hand_over();
      header().full[place_.stage].wait(place_.phase);
      if (FK_RARELY(params_.config.converts_cache))  // synccheck wants a wait in every phase
        header().converted[place_.stage].wait(place_.phase);
#pragma unroll
      for (int step = 0; step < 4 * kQuerySlabs; ++step)
        queries[4 * kQuerySlabs * entry + step] = query_half(place_).a_operand(warp, step);
    }
  }

  FK_DEVICE void hand_over() {
    header().weighed[place_.stage].arrive();
    place_.advance(kStages);
  }

  FK_DEVICE void store(const typename Rows::Weights& weights) const {
    const int lane = fresh_lane_id(), row = threadIdx.x / kWarpSize * 16 + lane % 16;
    sync_at(kScorers, kWarpgroupThreads);  // no warp still reads the rope channels
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      store_matrices(weights_of(place_, step) + 16 * (lane / 16 * kMlaWgmmaRows + row),
                     weights[step]);
  }

  // The tile before is handed over late, so that its sums fill the time of this one's softmax.
  FK_DEVICE void hand_over_and_dot(const Matrices (&queries)[kLatentDim / 16],
                                   typename Rows::Scores& dots) {
    constexpr int kLatentSteps = kLatentDim / 16, kHandOverStep = 30;  // of 36
    PipelineState next = place_;
    next.advance(kStages);
    (params_.config.converts_cache ? header().converted : header().full)[next.stage].wait(
        next.phase);
    fence_async_access();
    begin_products();
    const auto keys = [&](int step) { return Descriptor::over_channels(tile(next), step); };
    wgmma<kIsBf16, false, false>(dots, queries[0], keys(0));
#pragma unroll
    for (int step = 1; step < kLatentSteps + kRopeDim / 16; ++step) {
      if (step == kHandOverStep) header().weighed[place_.stage].arrive();
      if (step < kLatentSteps) {
        wgmma<kIsBf16, true, false>(dots, queries[step], keys(step));
      } else {
        wgmma<kIsBf16, true, false>(
            dots, Descriptor::over_channels(rope_queries(), step - kLatentSteps), keys(step));
      }
    }
    commit_products();
    place_ = next;
    wait_for_products<0>(dots);
  }

  const MlaParams& params_;
  PipelineState place_;
};

template <bool kIsBf16>
class Adder {
 public:
  FK_DEVICE explicit Adder(const MlaWgmmaParams& params) : maps_(params), params_(params.mla) {}

  FK_DEVICE void attend() {
    const MlaBlock& block = header().block;
    const int tiles = tile_count();
    Accumulator output[kChannels / 8] = {};
    if (tiles > 0) {
      const int boxed_tiles =
          uniform(params_.config.uses_tma ? (block.keys().end - block.keys().begin) / kKeys : 0);
      RowIterators iterators{{params_, block, loader_ / 2 * kMlaBoxKeys}};
      if (is_loader()) load_queries();
#pragma unroll
      for (int entry = 0; entry < kQueryEntries; ++entry) finish_loading();
      // It starts as many steps early as the pipeline has stages, to fill that.
      int index = -kStages;
#pragma unroll 1
      do {
        const int run_end = fk::min(fk::max(index, 0) + kRun, tiles);
#pragma unroll 1
        for (; index < run_end; ++index) {
          if (index >= -kQueryEntries) {
            header().weighed[used_.stage].wait(used_.phase);
            if (index >= 0) add_values(output, index);
            used_.advance(kStages);
            sync_at(kAdders, kAdderThreads);
          }
          const int wanted = index + kStages;
          if (is_loader() && wanted < boxed_tiles) {
            copy_boxes(iterators[0]);
          } else if (is_loader() && wanted < tiles) {
            gather(iterators, wanted == boxed_tiles ? wanted * kKeys : -1);
          }
          if (wanted < tiles) finish_loading();
          if (FK_RARELY(params_.config.converts_cache) && wanted <= tiles) convert(wanted - 1);
        }
        if (FK_RARELY(tiles > kRun)) repark(output, {index > kRun, index < tiles});
      } while (index < tiles);
    }
    sync_at(kAimed, kMlaWgmmaThreads);
    const auto& aim = aim_of<kIsBf16>(loader_ % kWarpgroupWarps * kWarpSize + fresh_lane_id());
    if (FK_RARELY(uniform(block.folds))) fold(output, aim.folds);
    aim.rows.from_channel(params_.problem, kChannels * half_).write(params_.problem, output);
  }

 private:
  static constexpr int kChannels = kLatentDim / 2;
  static constexpr int kRun = tiles_per_run(kKeys, kIsBf16);
  using RowIterators = RowIterator<kKeys>[2];

  static FK_DEVICE int thread() { return threadIdx.x - kWarpgroupThreads; }
  static FK_DEVICE int own_row() { return thread() / 8; }  // and the one half a tile further

  FK_DEVICE bool is_loader() const { return loader_ < kLoaderThreads / kWarpSize; }

  // Every adder arrives, so that an entry's barrier alone orders its reads of the stage's shrink
  // factors before the scorer's next. racecheck loses track of a numbered barrier in between.
  FK_DEVICE void finish_loading() {
    header().full[loaded_.stage].arrive();
    loaded_.advance(kStages);
  }

  FK_DEVICE void load_queries() {
    const MlaBlock& block = header().block;
    constexpr int kPassRows = kKeys / 2, kPasses = ceil_div(kMlaWgmmaRows, kPassRows);
    const int first = own_row();
    PipelineState place = loaded_;
    RowAddress rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      rows[pass] = block.query(params_, first + pass * kPassRows);
#pragma unroll
    for (int entry = 0; entry < kQueryEntries; ++entry) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = first + pass * kPassRows;
        if (pass == kPasses - 1 && uniform(row) >= kMlaWgmmaRows) break;
        copy_slabs<kQuerySlabs>(rows[pass].latent + entry * kQuerySlabs * 128, row,
                                query_half(place));
        if (entry == kQueryEntries - 1) copy_slabs<1>(rows[pass].rope, row, rope_queries());
      }
      header().full[place.stage].arrive_when_copied();
      place.advance(kStages);
    }
  }

  // Copies by cp.async queue up with the scorer's exponentials, and slow those down. TMA does not.
  // Two warps share out the slabs of a box.
  FK_DEVICE void copy_boxes(RowIterator<kKeys>& iterator) {
    const auto place = iterator.next(params_, header().block);
    const int token = uniform(place.token),
              outer = uniform(params_.problem.k.outer_stride ? place.outer : 0);
    const int first_slab = loader_ % 2 * kLatentSlabs / 2;
    char* first_row = tile(loaded_).data + loader_ / 2 * kMlaBoxKeys * 128;
    Barrier& full = header().full[loaded_.stage];
    if (is_elected()) {
      expect_bytes(full, (kLatentSlabs / 2 + loader_ % 2) * kMlaBoxKeys * 128);
#pragma unroll
      for (int slab = first_slab; slab < first_slab + kLatentSlabs / 2; ++slab) {
        copy_box(first_row + slab * SharedTile<kKeys>::kSlabBytes, &maps_.latent, 64 * slab, token,
                 0, outer, full);
      }
      if (loader_ % 2)
        copy_box(first_row + kLatentSlabs * SharedTile<kKeys>::kSlabBytes, &maps_.rope, 0, token, 0,
                 outer, full);
    }
    __syncwarp();
    full.arrive();
  }

  // Unless `first_key` is negative, the iterators start afresh from there.
  FK_DEVICE void gather(RowIterators& iterators, int first_key) {
#pragma unroll
    for (int i = 0; i < 2 && first_key >= 0; ++i)
      iterators[i] = {params_, header().block, first_key + own_row() + i * kKeys / 2};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      copy_row<false>(iterators[i].next(params_, header().block).address(params_),
                      own_row() + i * kKeys / 2, tile(loaded_));
    header().full[loaded_.stage].arrive_when_copied();
  }

  // Tile `index`, which is two entries ahead of the one that will be added next. Before the first,
  // the entries of the queries pass unchanged.
  FK_DEVICE void convert(int index) const {
    PipelineState place = used_;
#pragma unroll
    for (int entry = 0; entry < kQueryEntries; ++entry, place.advance(kStages)) {
      if (index < 0) header().converted[place.stage].arrive();
    }
    if (index < 0) return;
    header().full[place.stage].wait(place.phase);
    convert_tile<kIsBf16, kAdderThreads, 2>(tile(place), loader_ * kWarpSize + fresh_lane_id());
    fence_async_access();
    header().converted[place.stage].arrive();
  }

  FK_DEVICE int output_row(int row) const {
    return loader_ % kWarpgroupWarps * 16 + fresh_lane_id() / 4 + 8 * row;
  }

  FK_DEVICE void fold(Accumulator (&output)[kChannels / 8], const Fold (&folds)[2]) const {
    const auto record = [&](int row) {
      return header().block.record_of(params_, 1, output_row(row)) + kChannels * half_;
    };
    // Registers hold few loads at a time, so none of them should go as far as memory.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* line = record(i % 2) + 32 * (fresh_lane_id() % 4 + i / 2 * 4);
      prefetch_line_if(true, reinterpret_cast<const char*>(line));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      folds[row].add<8>(output, row, RowTile<kKeys, kIsBf16>::kOutputFactor, record(row),
                        params_.problem.value_dim() - kChannels * half_);
    }
  }

  FK_DEVICE float2& shrunk() const { return header().shrunk[8 * loader_ + fresh_lane_id() / 4]; }

  FK_DEVICE void repark(Accumulator (&output)[kChannels / 8], ParkingTurn turn) const {
    __syncwarp();
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      kernels::repark(
          output, row,
          header().block.parking(params_, output_row(row), loader_ / kWarpgroupWarps * kChannels),
          turn.has_parked ? (&shrunk().x)[row] : 0, turn);
    }
    if (fresh_lane_id() % 4 == 0) shrunk() = {1, 1};
  }

  FK_DEVICE void add_values(Accumulator (&output)[kChannels / 8], int index) const {
    const float2 shrink = shrink_factors(used_);
    if (FK_RARELY(__any_sync(kAllLanes, shrink.x != 1 || shrink.y != 1))) {
      scale_row(output, 0, shrink.x);
      scale_row(output, 1, shrink.y);
      if (index >= kRun && fresh_lane_id() % 4 == 0)
        shrunk() = {shrunk().x * shrink.x, shrunk().y * shrink.y};
    }
    const SharedTile<kKeys> values{tile(used_).data +
                                   half_ * (kChannels / 64) * SharedTile<kKeys>::kSlabBytes};
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma<kIsBf16, true, true>(output, Descriptor::of_vec8s(weights_of(used_, step)),
                                 Descriptor::over_rows(values, step));
    }
    commit_products();
    wait_for_products<0>(output);
  }

  const MlaWgmmaParams& maps_;
  const MlaParams& params_;
  const int half_ = uniform(thread() / kWarpgroupThreads);
  const int loader_ = uniform(thread() / kWarpSize);
  PipelineState loaded_, used_;
};

template <bool kIsBf16>
__global__ void __launch_bounds__(kMlaWgmmaThreads, 1)
    mla_wgmma(const __grid_constant__ MlaWgmmaParams all) {
  const MlaParams& params = all.mla;
  if (threadIdx.x == kWarpSize) {
    for (Barrier& full : header().full) full.init(kAdderThreads + kLoaderThreads);
    for (Barrier& converted : header().converted) converted.init(kAdderThreads);
    for (Barrier& weighed : header().weighed) weighed.init(kWarpgroupThreads);
    header().all_came.init(kMlaWgmmaThreads);
  }
  if (threadIdx.x == 2 * kWarpSize && params.config.uses_tma) {
    prefetch_tensor_map(&all.latent);
    prefetch_tensor_map(&all.rope);
  }
  fence_async_access();
  header().block.start(params);
  let_next_kernel_start();
  if (warp_id() < kWarpgroupWarps) {
    raise_registers_to<184>();
    Scorer<kIsBf16> scorer(params);
    header().block.for_each_segment<true>(params, [&] { scorer.attend(); }, BothRoles{});
  } else {
    lower_registers_to<160>();
    Adder<kIsBf16> adder(all);
    header().block.for_each_segment<false>(params, [&] { adder.attend(); }, BothRoles{});
  }
}

FK_GROUP(mla_wgmma) { return listed_variants<mla_wgmma<false>, mla_wgmma<true>>(); }

}  // namespace fatattn::kernels
