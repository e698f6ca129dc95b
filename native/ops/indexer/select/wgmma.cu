// The indexer's scores on Hopper, in e4m3.
#include "fatkernels/ptx/tma.cuh"
#include "fatkernels/ptx/variants.h"
#include "fatkernels/ptx/wgmma.cuh"
#include "ops/indexer/select/score.cuh"

namespace fatattn::kernels {

template <int kChunk>
struct IndexerWgmma {
  static constexpr int kHeads = kChunk, kColumnBytes = kIndexDim;

  struct Keys {
    const Matrices (&steps)[4];

    FK_DEVICE explicit Keys(const Matrices (&raw)[4]) : steps(raw) {}
  };

  static FK_DEVICE void stage(SharedTile<kHeads> chunk, int column, int piece, Words<16> bytes) {
    store_as(chunk.at(column, piece), bytes);
  }
  static FK_DEVICE void finish_staging() { fence_async_access(); }

  static FK_DEVICE Descriptor first_chunk(char* data) {
    return Descriptor::over_channels(SharedTile<kHeads>{data}, 0);
  }

  static FK_DEVICE void start(const Keys& keys, Descriptor& chunk,
                              Accumulator (&dots)[kHeads / 8]) {
    begin_products();
    wgmma_e4m3<false>(dots, keys.steps[0], chunk);
#pragma unroll
    for (int step = 1; step < 4; ++step)
      wgmma_e4m3<true>(dots, keys.steps[step], {chunk.low + 2 * step});
    commit_products();
    chunk.low += kHeads * kColumnBytes / 16;
  }

  template <int kPending>
  static FK_DEVICE void finish(Accumulator (&dots)[kHeads / 8]) {
    wait_for_products<kPending>(dots);
  }
};

template <int kHeads>
__global__ void __launch_bounds__(kScoreWgmmaWarps* kWarpSize, 1)
    indexer_wgmma(const __grid_constant__ IndexerParams params) {
  indexer::Scorer<IndexerWgmma<kHeads>>::run(params);
}

FK_GROUP(indexer_wgmma) {
  return listed_variants<indexer_wgmma<kChunkHeads[0]>, indexer_wgmma<kChunkHeads[1]>>();
}

}  // namespace fatattn::kernels
