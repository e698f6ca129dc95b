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

template <int kTiles, int kKeys, bool kIsBf16>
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
      Walks walks;
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) walks[i] = {params_, block(), loaded_row(i)};
      Queries queries;
      const int ahead = (params_.shape.stages - 1) * kKeys;
#pragma unroll 1
      for (int key = keys.begin; key < smaller(keys.begin + ahead, keys.end); key += kKeys)
        load_tile(walks);
      load_queries(queries);
      const bool has_rows = uniform(first_row() < block().rows);
#pragma unroll 1
      for (int key = keys.begin; key < keys.end;
           key += kKeys, used_.advance(params_.shape.stages)) {
        if (!has_rows) {
          __syncthreads();
          if (key + ahead < keys.end) load_tile(walks);
          continue;
        }
        header().filled[used_.stage].wait(used_.lap);
        publish_dots(queries, key);
        __syncthreads();  // also frees the tile before this one
        if (key + ahead < keys.end) load_tile(walks);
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
  using Rows = RowTile<kKeys, kIsBf16>;
  using Weights = typename Rows::Weights[kTiles];
  using Walks = RowWalk<kKeys>[kKeys / 16];
  using Queries = Matrices[kTiles][kSteps + 1];  // the last step is of the rope channels

  static FATATTN_DEVICE const MlaBlock& block() { return header().block; }
  FATATTN_DEVICE int quarter() const { return warp_ % kMlaTeamWarps; }
  FATATTN_DEVICE int team() const { return warp_ / kMlaTeamWarps; }
  FATATTN_DEVICE int loaded_row(int pass) const {
    return 16 * pass + 4 * quarter() + lane_id() / 8;
  }
  FATATTN_DEVICE int first_row() const { return team() * 16 * kTiles; }

  static FATATTN_DEVICE SharedTile<kKeys> tile(int stage) {
    return {shared_at(kMlaMmaHeaderBytes + stage * kKeys * kLatentRowBytes)};
  }
  FATATTN_DEVICE SharedTile<kKeys> own_channels() const {
    return {tile(used_.stage).data + quarter() * (kChannels / 64) * SharedTile<kKeys>::kSlabBytes};
  }

  // Tiles take its two halves in turn.
  FATATTN_DEVICE float4& exchange(int key, int of_quarter, int index) const {
    auto* first = reinterpret_cast<float4*>(tile(params_.shape.stages).data +
                                            team() * mla_exchange_bytes(16 * kTiles, kKeys));
    return first[((key / kKeys % 2 * kMlaTeamWarps + of_quarter) * kTiles * kKeys / 8 + index) *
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

  FATATTN_DEVICE void load_tile(Walks& walks) {
    if (team() == 1) {
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i)
        walks[i].template copy_next<true>(params_, block(), loaded_row(i), tile(loaded_.stage));
      header().filled[loaded_.stage].arrive_when_copied();
    }
    loaded_.advance(params_.shape.stages);
  }

  FATATTN_DEVICE void publish_dots(const Queries& queries, int key) const {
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
  FATATTN_DEVICE void gather_dots(int rows, int key, typename Rows::Scores& dots) const {
#pragma unroll
    for (int octet = 0; octet < kKeys / 8; ++octet) {
      float4 parts[kMlaTeamWarps];
#pragma unroll
      for (int i = 0; i < kMlaTeamWarps; ++i) parts[i] = exchange(key, i, kKeys / 8 * rows + octet);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        dots[octet].value[i] =
            ((&parts[0].x)[i] + (&parts[1].x)[i]) + ((&parts[2].x)[i] + (&parts[3].x)[i]);
    }
  }

  FATATTN_DEVICE void accumulate(const Weights& weights,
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
  const int warp_ = warp_id();
  RingPlace loaded_, used_;
};

template <int kTiles, int kKeys, bool kIsBf16>
__global__ void __launch_bounds__(kMlaTeams * kMlaTeamWarps * kWarpSize, 1)
    mla_mma(const FATATTN_GRID_CONSTANT MlaParams params) {
  if (threadIdx.x < kMostMlaStages) header().filled[threadIdx.x].init(kMlaTeamWarps * kWarpSize);
  prefetch_inputs(params);
  wait_for_previous_kernel();
  let_next_kernel_start();
  TeamWarp<kTiles, kKeys, kIsBf16> warp(params);
  header().block.for_each_segment<true>(params, [&] { warp.attend(); });
}

const void* mla_mma_kernel(int variant) {
  return numbered_kernel<2 * std::extent_v<decltype(kMlaMmaVariants)>>(variant, [](auto index) {
    return mla_mma<kMlaMmaVariants[index / 2].team_rows / 16, kMlaMmaVariants[index / 2].keys,
                   index % 2>;
  });
}

}  // namespace fatattn::kernels
