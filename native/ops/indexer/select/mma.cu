// The indexer's scores on mma.sync, in fp16, which holds e4m3 exactly. Of every 16 channels, the
// first two of each word come first.
#include "common/fp8.cuh"
#include "fatkernels/ptx/variants.h"
#include "ops/indexer/select/score.cuh"

namespace fatattn::kernels {

template <int kChunk>
struct IndexerMma {
  static constexpr int kHeads = kChunk, kColumnBytes = 2 * kIndexDim, kSteps = kIndexDim / 16;

  static FK_DEVICE Pair half_of(uint32_t word, int half) {
    return half ? unpack_fp8<Type::kE4m3, 2, 3>(word) : unpack_fp8<Type::kE4m3, 0, 1>(word);
  }

  struct Keys {
    Matrices steps[kSteps];

    FK_DEVICE explicit Keys(const Matrices (&raw)[4]) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          steps[step].pair[i] = half_of(raw[step / 2].pair[step % 2 * 2 + i % 2], i / 2);
      }
    }
  };

  static FK_DEVICE void stage(SharedTile<kHeads> chunk, int column, int piece, Words<16> bytes) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Words<16> vec8;
#pragma unroll
      for (int i = 0; i < 4; ++i) vec8.word[i] = half_of(bytes.word[i], half);
      store_as(chunk.at(column, piece % 4 * 2 + half, piece / 4), vec8);
    }
  }
  static FK_DEVICE void finish_staging() {}

  static FK_DEVICE SharedTile<kHeads> first_chunk(char* data) { return {data}; }

  static FK_DEVICE void start(const Keys& keys, SharedTile<kHeads>& chunk,
                              Accumulator (&dots)[kHeads / 8]) {
#pragma unroll
    for (Accumulator& each : dots) each = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int down = 0; down < kHeads / 16; ++down)
        mma_wide<false>(dots + 2 * down, keys.steps[step], chunk.b_operands_by_rows(down, step));
    }
    chunk.data += kHeads * kColumnBytes;
  }

  template <int>
  static FK_DEVICE void finish(Accumulator (&)[kHeads / 8]) {}
};

template <int kHeads>
__global__ void __launch_bounds__(kScoreMmaWarps* kWarpSize, 1)
    indexer_mma(const __grid_constant__ IndexerParams params) {
  indexer::Scorer<IndexerMma<kHeads>>::run(params);
}

FK_GROUP(indexer_mma) {
  return listed_variants<indexer_mma<kChunkHeads[0]>, indexer_mma<kChunkHeads[1]>>();
}

}  // namespace fatattn::kernels
