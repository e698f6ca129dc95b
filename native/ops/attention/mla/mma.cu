// MLA on mma.sync. A team of four warps has 16 or 32 rows, and each warp a quarter of the channels:
// it holds those of the queries and of the output in registers. The warps add up their partial
// scores through shared memory, and then all do the same softmax.
//
// The second of a block's two teams loads the tiles. Up to 32 rows, that is all it does.
#include "fatkernels/ptx/variants.h"
#include "ops/attention/mla/mma_loader.cuh"
#include "ops/attention/mla/rows.cuh"

namespace fatattn::kernels {

using namespace mla;

template <int kVariant, bool kIsBf16>
class TeamWarp {
 public:
  FK_DEVICE explicit TeamWarp(const MlaParams& params) : params_(params) {}

  FK_DEVICE void attend() {
    const KeyRange<int32_t> keys{uniform(block().keys().begin), uniform(block().keys().end)};
    Loader loader(params_, keys);
    if (is_loader()) loader.fill_pipeline(used_);
    block().open_combiner();
    if constexpr (!FullStages::kHasBarriers) __syncthreads();
    Rows rows[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      rows[i].start(params_);
      if (keys.begin < keys.end && Rows::has_factors(params_, block(), first_row() + 16 * i))
        atomicMin(&block().plain_end, 0);
    }
    Queries queries = {};
    take_queries(loader, keys.begin, queries);
    if (FK_RARELY(params_.config.converts_cache)) {
      if (keys.begin < keys.end) convert(0);
      __syncthreads();
    }
    Accumulator output[kTiles][kChannels / 8] = {};
    // With two tiles of rows there are no registers for these, so they are read each time.
    const int32_t kept_rows = uniform(block().rows), kept_end = uniform(block().plain_end);
    const auto has_rows = [&] {
      return first_row() < (kTiles > 1 ? uniform(block().rows) : kept_rows);
    };
    const auto plain_end = [&] { return kTiles > 1 ? uniform(block().plain_end) : kept_end; };
#pragma unroll 1
    for (int key = keys.begin; key < keys.end; key += kKeys, used_.advance(stages())) {
      if (has_rows()) {
        header().full.wait(used_);
        publish_dots(queries, key);
      }
      if (FK_RARELY(params_.config.converts_cache) && key + kKeys < keys.end) convert(1);
      __syncthreads();  // also frees the tile before this one
      if (is_loader() && key > keys.begin)
        loader.load_tile(key + (stages() - 1) * kKeys, (used_.stage ? used_.stage : stages()) - 1);
      if (!has_rows()) continue;
      const bool is_plain = key != keys.begin && key + kKeys <= plain_end();
      Weights weights;
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        typename Rows::Scores dots;
        gather_dots(i, key, dots);
        rows[i].weigh(
            params_, block(), [i] { return fresh_first_row() + 16 * i; }, key, is_plain, dots,
            weights[i], [&](int row, float factor) { scale_row(output[i], row, factor); });
      }
      accumulate(weights, output);
      if (FK_RARELY(key - keys.begin >= int(Parking::kRun - 1) * kKeys))
        repark(rows, output, keys, key);
    }
    if (!has_rows()) return;
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      rows[i]
          .finish(params_, block(), fresh_first_row() + 16 * i, kChannels * quarter())
          .write(params_.problem, output[i]);
  }

 private:
  static constexpr int kTiles = kMlaMmaVariants[kVariant].team_rows / 16;
  static constexpr int kKeys = kMlaMmaVariants[kVariant].keys;
  static constexpr int kChannels = kLatentDim / kMlaTeamWarps, kSteps = kChannels / 16;
  using Rows = RowTile<kKeys, kIsBf16>;
  using Weights = typename Rows::Weights[kTiles];
  using Loader = PipelineLoader<kKeys>;
  using Parking = ForwardParking<kKeys, kIsBf16>;
  using Queries = Matrices[kTiles][kSteps + 1];  // the last step is of the rope channels

  static FK_DEVICE MlaBlock& block() { return header().block; }
  FK_DEVICE int quarter() const { return warp_ % kMlaTeamWarps; }
  FK_DEVICE int team() const { return warp_ / kMlaTeamWarps; }
  FK_DEVICE bool is_loader() const { return team() == 1; }
  FK_DEVICE int stages() const { return params_.config.stages; }
  FK_DEVICE int first_row() const { return team() * 16 * kTiles; }
  static FK_DEVICE int fresh_first_row() { return fresh_warp_id() / kMlaTeamWarps * 16 * kTiles; }

  static FK_DEVICE SharedTile<kKeys> tile(int stage) { return Loader::tile(stage); }
  FK_DEVICE SharedTile<kKeys> own_channels() const {
    return {tile(used_.stage).data + quarter() * (kChannels / 64) * SharedTile<kKeys>::kSlabBytes,
            kTiles > 1 ? fresh_lane_id() : lane_id()};
  }

  // Tiles take its two halves in turn.
  FK_DEVICE float4& exchange(int key, int of_quarter, int index) const {
    auto* first = reinterpret_cast<float4*>(tile(stages()).data +
                                            team() * mla_exchange_bytes(16 * kTiles, kKeys));
    return first[((key / kKeys % 2 * kMlaTeamWarps + of_quarter) * kTiles * kKeys / 8 + index) *
                     kWarpSize +
                 lane_id()];
  }

  // The tile that is `ahead` of the one in use.
  FK_DEVICE void convert(int ahead) const {
    if (!is_loader()) return;
    PipelineState place = used_;
    place.advance(stages(), ahead);
    header().full.wait(place);
    convert_tile<kIsBf16, kMlaTeamWarps * kWarpSize, kTiles == 1 ? 9 : 3>(
        tile(place.stage), fresh_warp_id() % kMlaTeamWarps * kWarpSize + fresh_lane_id());
  }

  FK_DEVICE void take_queries(Loader& loader, int32_t end, Queries& queries) {
#pragma unroll 1
    for (int key = loader.first_key(); key < end;) {
      const bool are_own = key - loader.first_key() == first_row() / 16 * kKeys;
#pragma unroll
      for (int i = 0; i < kTiles; ++i, key += kKeys) {
        header().full.wait(used_);
        if (are_own) {
#pragma unroll
          for (int step = 0; step < kSteps; ++step)
            queries[i][step] = own_channels().a_operand(0, step);
          queries[i][kSteps] = rope_slab(tile(used_.stage)).a_operand(0, quarter());
        }
        __syncthreads();
        if (is_loader()) loader.load(key + stages() * kKeys, used_.stage);
        used_.advance(stages());
      }
    }
  }

  FK_DEVICE void publish_dots(const Queries& queries, int key) const {
    typename Rows::Scores dots[kTiles] = {};
#pragma unroll
    for (int step = 0; step <= kSteps; ++step) {
#pragma unroll
      for (int down = 0; down < kKeys / 16; ++down) {
        const Matrices keys =
            step < kSteps ? own_channels().b_operands_by_rows(down, step)
                          : rope_slab(tile(used_.stage)).b_operands_by_rows(down, quarter());
#pragma unroll
        for (int i = 0; i < kTiles; ++i)
          mma_wide<kIsBf16>(dots[i] + 2 * down, queries[i][step], keys);
      }
    }
#pragma unroll
    for (int i = 0; i < kTiles * kKeys / 8; ++i)
      exchange(key, quarter(), i) = bit_cast<float4>(dots[i / (kKeys / 8)][i % (kKeys / 8)]);
  }

  // Every warp adds in the same order, and so gets the same bits.
  FK_DEVICE void gather_dots(int rows, int key, typename Rows::Scores& dots) const {
#pragma unroll
    for (int vec8 = 0; vec8 < kKeys / 8; ++vec8) {
      float4 parts[kMlaTeamWarps];
#pragma unroll
      for (int i = 0; i < kMlaTeamWarps; ++i) parts[i] = exchange(key, i, kKeys / 8 * rows + vec8);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        dots[vec8].value[i] =
            ((&parts[0].x)[i] + (&parts[1].x)[i]) + ((&parts[2].x)[i] + (&parts[3].x)[i]);
    }
  }

  // After a tile, when the most registers are free; the results count as one more. The references
  // of the parked sums follow the exchange.
  FK_DEVICE void repark(const Rows (&rows)[kTiles], Accumulator (&output)[kTiles][kChannels / 8],
                        KeyRange<int32_t> keys, int key) const {
    const int index = (key - keys.begin) / kKeys + 1,
              count = ceil_div(keys.end - keys.begin, kKeys) + 1;
    if (!Parking::is_due(index, count)) return;
    auto* references =
        reinterpret_cast<float*>(tile(stages()).data +
                                 (team() + 1) * mla_exchange_bytes(16 * kTiles, kKeys)) -
        16 * kTiles * kMlaTeamWarps;
    const ParkingRow found =
        block().parking(params_, first_row() + fresh_lane_id(), kChannels * quarter());
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int row = 8 * i + fresh_lane_id() / 4;
      kernels::repark(output[i / 2], i % 2, found.of_lane(row),
                      references[16 * kTiles * quarter() + row], rows[i / 2].reference(i % 2),
                      Parking::turn(index, count));
    }
  }

  FK_DEVICE void accumulate(const Weights& weights,
                            Accumulator (&output)[kTiles][kChannels / 8]) const {
#pragma unroll
    for (int down = 0; down < kKeys / 16; ++down) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const Matrices values = own_channels().b_operands_by_channels(down, step);
#pragma unroll
        for (int i = 0; i < kTiles; ++i)
          mma_wide<kIsBf16>(output[i] + 2 * step, weights[i][down], values);
      }
    }
  }

  const MlaParams& params_;
  const int warp_ = fresh_warp_id();
  PipelineState used_;
};

template <int kVariant, bool kIsBf16>
FK_DEVICE void run_mma(const MlaParams& params) {
  header().block.start(params);
  let_next_kernel_start();
  TeamWarp<kVariant, kIsBf16> warp(params);
  header().block.for_each_segment<true>(params, [&] { warp.attend(); }, WholeBlock{});
}

template <int kVariant, bool kIsBf16>
__global__ void __launch_bounds__(kMlaTeams * kMlaTeamWarps * kWarpSize, 1)
    mla_mma(const FK_GRID_CONSTANT MlaParams params) {
  constexpr int kLeastBytes = mla_shared_bytes(kMlaMmaVariants[kVariant], 1, kFewestMlaStages);
  if (threadIdx.x == kWarpSize) header().full.init();
  if constexpr (kArch < 80 && (kIsBf16 || kLeastBytes > kTuringSharedBytes)) {
    __trap();
  } else if constexpr (kMlaMmaVariants[kVariant].is_specialized) {
    MlaParams known = params;
    known.config.places = known.split.spare_tiles = 0;
    known.problem.mask.type = Type::kNone;
    known.config.has_query_factors = known.config.converts_cache = known.split.keeps_splits = false;
    run_mma<kVariant, kIsBf16>(known);
  } else {
    run_mma<kVariant, kIsBf16>(params);
  }
}

FK_GROUP(mla_mma) {
  return numbered_variants<2 * std::extent_v<decltype(kMlaMmaVariants)>>(
      [](auto index) { return mla_mma<index / 2, index % 2>; });
}

}  // namespace fatattn::kernels
