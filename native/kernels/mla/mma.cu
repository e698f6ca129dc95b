// MLA on mma.sync. A team of four warps has 16 or 32 rows, and each warp a quarter of the channels:
// it holds those of the queries and of the output in registers. The warps add up their partial
// scores through shared memory, and then all do the same softmax.
//
// The second of a block's two teams loads the tiles. Up to 32 rows, that is all it does.
#include "kernels/common/variants.cuh"
#include "kernels/mla/feed.cuh"
#include "kernels/mla/rows.cuh"

namespace fatattn::kernels {

using namespace mla;

// Shared memory is this, a ring of tiles, and each team's exchange.
struct MmaHeader {
  MlaBlock block;
  Barrier filled[kMostMlaStages];
};
static_assert(sizeof(MmaHeader) <= kMlaMmaHeaderBytes);

FATATTN_DEVICE MmaHeader& header() { return *reinterpret_cast<MmaHeader*>(shared_at(0)); }

template <int kTiles, bool kIsBf16>
class TeamWarp {
 public:
  FATATTN_DEVICE explicit TeamWarp(const MlaParams& params) : params_(params) {}

  FATATTN_DEVICE void attend() {
    const KeyRange<int32_t> keys{uniform(block().keys().begin), uniform(block().keys().end)};
    Rows rows[kTiles];
    Accumulator output[kTiles][kChannels / 8] = {};
#pragma unroll
    for (int i = 0; i < kTiles; ++i) rows[i].start(params_, block(), first_row() + 16 * i);
    if (keys.begin < keys.end) {
      RowWalk<kTileKeys> walk(params_, block(), 4 * quarter() + lane_id() / 8);
      Queries queries;
      const int ahead = (params_.shape.stages - 1) * kTileKeys;
#pragma unroll 1
      for (int key = keys.begin; key < smaller(keys.begin + ahead, keys.end); key += kTileKeys)
        load_tile(walk);
      load_queries(queries);
      const bool has_rows = uniform(first_row() < block().rows);
#pragma unroll 1
      for (int key = keys.begin; key < keys.end; key += kTileKeys, used_.advance(params_.shape.stages)) {
        if (!has_rows) {
          __syncthreads();
          if (key + ahead < keys.end) load_tile(walk);
          continue;
        }
        header().filled[used_.stage].wait(used_.lap);
        publish_dots(queries, key);
        __syncthreads();  // also frees the tile before this one
        if (key + ahead < keys.end) load_tile(walk);
        Weights weights;
#pragma unroll
        for (int i = 0; i < kTiles; ++i) {
          typename Rows::Scores dots;
          gather_dots(i, key, dots);
          rows[i].weigh(params_, block(), key, key == keys.begin, dots, weights[i],
                        [&](int row, float factor) { scale_row(output[i], row, factor); });
        }
        accumulate(weights, output);
      }
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i)
      rows[i].finish(params_, block(), kChannels * quarter()).write(params_.problem, output[i]);
  }

 private:
  static constexpr int kChannels = kLatentDim / kMlaTeamWarps, kSteps = kChannels / 16;
  using Rows = RowTile<kTileKeys, kIsBf16>;
  using Weights = typename Rows::Weights[kTiles];
  using Queries = Matrices[kTiles][kSteps + 1];  // the last step is of the rope channels

  static FATATTN_DEVICE const MlaBlock& block() { return header().block; }
  FATATTN_DEVICE int quarter() const { return warp_ % kMlaTeamWarps; }
  FATATTN_DEVICE int team() const { return warp_ / kMlaTeamWarps; }
  FATATTN_DEVICE int first_row() const { return team() * 16 * kTiles; }

  static FATATTN_DEVICE SharedTile<kTileKeys> tile(int stage) {
    return {shared_at(kMlaMmaHeaderBytes + stage * kTileKeys * kLatentRowBytes)};
  }
  FATATTN_DEVICE SharedTile<kTileKeys> own_channels() const {
    return {tile(used_.stage).data +
            quarter() * (kChannels / 64) * SharedTile<kTileKeys>::kSlabBytes};
  }

  // Tiles take its two halves in turn.
  FATATTN_DEVICE float4& exchange(int key, int of_quarter, int index) const {
    auto* first = reinterpret_cast<float4*>(tile(params_.shape.stages).data +
                                            team() * mla_exchange_bytes(16 * kTiles));
    return first[((key / kTileKeys % 2 * kMlaTeamWarps + of_quarter) * 2 * kTiles + index) *
                     kWarpSize +
                 lane_id()];
  }

  FATATTN_DEVICE void load_queries(Queries& queries) const {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int row = first_row() + fragment_row() + 8 * i;
      const char* latent =
          block().query(params_.shape, params_.problem.q, row) + 2 * kChannels * quarter();
      const char* rope = block().query(params_.shape, params_.shape.q_rope, row) + 32 * quarter();
#pragma unroll
      for (int j = 0; j < 2 * (kSteps + 1); ++j) {
        const char* pairs = j < 2 * kSteps ? latent + 16 * j : rope + j % 2 * 16;
        queries[i / 2][j / 2].pair[j % 2 * 2 + i % 2] =
            __ldca(reinterpret_cast<const Pair*>(pairs) + fragment_column());
      }
    }
  }

  FATATTN_DEVICE void load_tile(RowWalk<kTileKeys>& walk) {
    if (team() == 1) {
      walk.copy_next(params_, block(), 4 * quarter() + lane_id() / 8, tile(loaded_.stage));
      header().filled[loaded_.stage].arrive_when_copied();
    }
    loaded_.advance(params_.shape.stages);
  }

  FATATTN_DEVICE void publish_dots(const Queries& queries, int key) const {
    // Two chains of sums, where there are registers, halve the wait.
    constexpr int kChains = 2 / kTiles;
    Accumulator dots[kChains][kTiles][2] = {};
#pragma unroll
    for (int step = 0; step <= kSteps; ++step) {
      const Matrices keys = step < kSteps
                                ? own_channels().b_operands_by_rows(0, step)
                                : rope_slab(tile(used_.stage)).b_operands_by_rows(0, quarter());
#pragma unroll
      for (int i = 0; i < kTiles; ++i) mma_wide<kIsBf16>(dots[step % kChains][i], queries[i][step], keys);
    }
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      Accumulator& sum = dots[0][i / 2][i % 2];
#pragma unroll
      for (int j = 0; j < 4 && kChains > 1; ++j) sum.value[j] += dots[kChains - 1][i / 2][i % 2].value[j];
      exchange(key, quarter(), i) = bit_cast<float4>(sum);
    }
  }

  // Every warp adds in the same order, and so gets the same bits.
  FATATTN_DEVICE void gather_dots(int rows, int key, typename Rows::Scores& dots) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float4 parts[kMlaTeamWarps];
#pragma unroll
      for (int i = 0; i < kMlaTeamWarps; ++i) parts[i] = exchange(key, i, 2 * rows + half);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        dots[half].value[i] =
            ((&parts[0].x)[i] + (&parts[1].x)[i]) + ((&parts[2].x)[i] + (&parts[3].x)[i]);
    }
  }

  FATATTN_DEVICE void accumulate(const Weights& weights,
                                 Accumulator (&output)[kTiles][kChannels / 8]) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Matrices values = own_channels().b_operands_by_channels(0, step);
#pragma unroll
      for (int i = 0; i < kTiles; ++i)
        mma_wide<kIsBf16>(output[i] + 2 * step, weights[i][0], values);
    }
  }

  const MlaParams& params_;
  const int warp_ = warp_id();
  RingPlace loaded_, used_;
};

template <int kTiles, bool kIsBf16>
__global__ void __launch_bounds__(kMlaTeams * kMlaTeamWarps * kWarpSize, 1)
    mla_mma(const FATATTN_GRID_CONSTANT MlaParams params) {
  if (threadIdx.x < kMostMlaStages) header().filled[threadIdx.x].init(kMlaTeamWarps * kWarpSize);
  wait_for_previous_kernel();
  let_next_kernel_start();
  TeamWarp<kTiles, kIsBf16> warp(params);
  header().block.for_each_segment<true>(params, [&] { warp.attend(); });
}

const void* mla_mma_kernel(int variant) {
  return numbered_kernel<4>(variant, [](auto index) { return mla_mma<1 + index / 2, index % 2>; });
}

}  // namespace fatattn::kernels
