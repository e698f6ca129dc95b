// output^T (16 channels x 8 rows) += V^T P^T, for each kind of V. kTiles counts groups of eight
// rows. Each kind leaves the channels in the order that it unpacks fastest.
#pragma once

#include "fatkernels/ptx/mma.cuh"
#include "ops/attention/decode/tile.cuh"
#include "ops/attention/decode/unpack.cuh"

namespace fatattn::kernels {

// The transposed weights of a tile, as B fragments.
template <int kTiles>
struct Weights {
  Pair pair[kTiles][2];
};

template <int kDim, int kTiles>
using OutputTiles = Accumulator[kDim / 16][kTiles];

template <bool kIsBf16, int kTiles>
FK_DEVICE void weigh(Accumulator (&sums)[kTiles], const Matrices& values,
                     const Weights<kTiles>& p) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    mma<kIsBf16>(sums[tile], values, p.pair[tile][0], p.pair[tile][1]);
  }
}

// Rows g and g + 8 of output tile i are channels 16i + g and 16i + g + 8.
template <Type kFormat, int kDim, int kTiles>
FK_DEVICE void weigh_16bit(OutputTiles<kDim, kTiles>& output, int v, const Weights<kTiles>& p) {
#pragma unroll
  for (int i = 0; i < kDim / 16; ++i) {
    const Matrices a = load_matrices_transposed(further(v, 2 * i));
    weigh<kFormat == Type::kBf16>(output[i], a, p);
  }
}

// Rows g and g + 8 of output tile i are channels 16i + 2g and 16i + 2g + 1.
template <Type kFormat, int kDim, int kTiles>
FK_DEVICE void weigh_fp8(OutputTiles<kDim, kTiles>& output, int v, const Weights<kTiles>& p) {
#pragma unroll
  for (int chunk = 0; chunk < kDim / 16; chunk += 2) {
    const auto [raw] = load_matrices_transposed(further(v, chunk));
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      // A word holds two channels of one key, then of the next; regroup it by channel.
      const uint32_t early = pick_bytes(raw[2 * step], 0, 0x3120);
      const uint32_t late = pick_bytes(raw[2 * step + 1], 0, 0x3120);
      const Matrices a{{unpack_fp8<kFormat, 0, 1>(early), unpack_fp8<kFormat, 2, 3>(early),
                        unpack_fp8<kFormat, 0, 1>(late), unpack_fp8<kFormat, 2, 3>(late)}};
      weigh<false>(output[chunk + step], a, p);
    }
  }
}

// With blocks, lane (g, t) takes an eighth of the channels of keys 2t, 2t + 1, 2t + 8 and 2t + 9.
// Rows g and g + 8 of output tile i are channels `channel() + i` and 16 more.
template <int kDim>
struct BlockShare {
  static constexpr int kWords = kDim / 64;
  int block = fragment_row() / (4 / kWords);
  int first_channel = fragment_row() % (4 / kWords) * 4 * kWords;

  FK_DEVICE int channel() const { return kBlockChannels * block + first_channel; }
};

// Where a lane starts reading a tile of V, or for blocks a row.
template <int kDim>
FK_DEVICE int value_lane_offset(Type format, int pitch) {
  const int lane = lane_id();
  if (is_block(format)) return BlockShare<kDim>().block * block_bytes(format);
  return is_fp8(format) ? swizzled(pitch, lane % 16, lane / 16)
                        : swizzled(pitch, lane % 8 + lane / 16 * 8, lane / 8 % 2);
}

template <Type kFormat, int kDim, int kTiles, class Tile>
FK_DEVICE void weigh_blocks(OutputTiles<kDim, kTiles>& output, const Tile& tile, int offset,
                            const Weights<kTiles>& p) {
  const BlockShare<kDim> share;
  using Slice = BlockSlice<kFormat, share.kWords, Tile::kHasAlignedWords>;
  const auto slice = [&](int key) {
    return Slice(tile.v_row(2 * fragment_column() + key, kFormat) + offset, share.first_channel);
  };
  const Slice keys[2][2] = {{slice(0), slice(1)}, {slice(8), slice(9)}};
  const BlockUnpacker<kFormat> unpack[2] = {{keys[0][0], keys[0][1]}, {keys[1][0], keys[1][1]}};
#pragma unroll
  for (int i = 0; i < kDim / 16; i += 2) {
    const int word = i / 4;
    const uint32_t interleave = i % 4 ? 0x7632 : 0x5410;
    Unpacked x[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto& [even, odd] = keys[half];
      const uint32_t low = pick_bytes(even.low[word], odd.low[word], interleave);
      const uint32_t high =
          kFormat == Type::kQ8_0 ? pick_bytes(even.high[word], odd.high[word], interleave) : 0;
      x[half] = unpack[half](low, high, i);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      weigh<false>(output[i + j], {{x[0].low[j], x[0].high[j], x[1].low[j], x[1].high[j]}}, p);
    }
  }
}

}  // namespace fatattn::kernels
