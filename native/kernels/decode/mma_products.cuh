// The two matrix products of a tile, for each kind of format, with the operands swapped:
//     scores^T (16 keys x 8 rows) = K Q^T         output^T (16 channels x 8 rows) += V^T P^T
// so that a GQA group fills the narrow side of the instruction. kTiles counts groups of eight rows.
// The order of channels in a product is free, so each format uses the one that it unpacks fastest.
#pragma once

#include "device/mma.cuh"
#include "kernels/decode/tile_ring.cuh"
#include "kernels/decode/unpack.cuh"

namespace fatattn::kernels {

template <int kDim>
FATATTN_DEVICE int query_offset(int row, int chunk) {
  return row * mma_query_pitch(kDim) + 16 * (chunk + chunk / 8 * 2);
}

// A lane's own starting place in the staged queries.
template <int kDim>
struct QueryTile {
  int offset;

  // The lane's chunk and `chunk` never sum across a multiple of eight.
  FATATTN_DEVICE const char* at(int tile, int chunk) const {
    return shared_at(offset + query_offset<kDim>(8 * tile, chunk));
  }
};

// How the lanes that hold one key, or one pair of keys, divide a row of blocks. Each takes channels
// `first_channel`.. of a block, 4 x kWords of them, and those 16 further on.
template <int kDim, int kLanes>
struct BlockShare {
  static constexpr int kWords = smaller(kDim / 8 / kLanes, 4);
  int block, first_channel;

  FATATTN_DEVICE explicit BlockShare(int index)
      : block(index / (4 / kWords)), first_channel(index % (4 / kWords) * 4 * kWords) {}
  FATATTN_DEVICE int channel() const { return kBlockChannels * block + first_channel; }
};

// Where a lane starts reading. These are worked out once, for the formats in use; left to itself
// the compiler would hold every format's in registers.
template <int kDim>
struct LaneOffsets {
  int k, v;  // from the start of their tiles
  QueryTile<kDim> q;

  FATATTN_DEVICE explicit LaneOffsets(const DecodeParams& params) {
    const int lane = lane_id(), g = fragment_row(), t = fragment_column();
    const Type k_format = params.problem.k.layout.format, v_format = params.problem.v.layout.format;
    const int k_pitch = params.shape.k.pitch, v_pitch = params.shape.v.pitch;
    const BlockShare<kDim, 4> k_share(t);
    k = is_block(k_format) ? g * k_pitch + k_share.block * block_bytes(k_format)
                           : swizzled(k_pitch, lane % 16, lane / 16);
    q.offset = params.shape.queries_offset +
               (is_block(k_format) ? query_offset<kDim>(g, k_share.channel() / 8)
                : is_fp8(k_format) ? query_offset<kDim>(g, 0) + 8 * t
                                   : query_offset<kDim>(lane % 8, lane / 8));
    v = is_block(v_format) ? 2 * t * v_pitch + BlockShare<kDim, 8>(g).block * block_bytes(v_format)
        : is_fp8(v_format) ? swizzled(v_pitch, lane % 16, lane / 16)
                           : swizzled(v_pitch, lane % 8 + lane / 16 * 8, lane / 8 % 2);
  }
};

// Two chains of sums, so that consecutive instructions do not wait for each other.
template <int kTiles>
using DotChains = Accumulator[2][kTiles];

template <Type kFormat, int kDim, int kTiles>
FATATTN_DEVICE void dot_16bit(DotChains<kTiles>& dots, int k, QueryTile<kDim> q) {
#pragma unroll
  for (int chunk = 0; chunk < kDim / 8; chunk += 4) {
    const Matrices first = load_matrices(further(k, chunk));
    const Matrices second = load_matrices(further(k, chunk + 2));
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const auto [b] = load_matrices(q.at(tile, chunk));
      mma<kFormat == Type::kBf16>(dots[0][tile], first, b[0], b[1]);
      mma<kFormat == Type::kBf16>(dots[1][tile], second, b[2], b[3]);
    }
  }
}

// Of every 16 channels, lane (g, t) gets 4t to 4t + 3.
template <Type kFormat, int kDim, int kTiles>
FATATTN_DEVICE void dot_fp8(DotChains<kTiles>& dots, int k, QueryTile<kDim> q) {
#pragma unroll
  for (int chunk = 0; chunk < kDim / 16; chunk += 2) {
    const auto [raw] = load_matrices(further(k, chunk));
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const uint32_t upper = raw[2 * step], lower = raw[2 * step + 1];
      const Matrices a{{unpack_fp8<kFormat, 0, 1>(upper), unpack_fp8<kFormat, 0, 1>(lower),
                        unpack_fp8<kFormat, 2, 3>(upper), unpack_fp8<kFormat, 2, 3>(lower)}};
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const auto b = load_as<uint2>(q.at(tile, 2 * (chunk + step)));
        mma<false>(dots[step][tile], a, b.x, b.y);
      }
    }
  }
}

// Of every four blocks, lane (g, t) takes block t of keys g and g + 8; of two, it takes a half.
template <Type kFormat, int kDim, int kTiles>
FATATTN_DEVICE void dot_blocks(DotChains<kTiles>& dots, const TileRows& rows, int k,
                               QueryTile<kDim> q, bool with_headroom) {
  const BlockShare<kDim, 4> share(fragment_column());
  constexpr int kWords = share.kWords;
  const int upper_block = k + rows.lead(fragment_row());
  const int lower_block = k + rows.lead(fragment_row() + 8) + 8 * rows.pitch;
  const Centring<kFormat> centring(with_headroom);
#pragma unroll
  for (int round = 0; round < ceil_div(kDim, 128); ++round) {
    const int offset = 4 * round * block_bytes(kFormat);
    // Swapping a word's middle bytes makes its two pairs neighbouring channels.
    using Slice = BlockSlice<kFormat, kWords>;
    const Slice upper(upper_block + offset, share.first_channel, 0x3120);
    const Slice lower(lower_block + offset, share.first_channel, 0x3120);
    const BlockUnpacker unpack_upper(centring, upper, upper, 1);
    const BlockUnpacker unpack_lower(centring, lower, lower, 1);
#pragma unroll
    for (int word = 0; word < kWords; word += 2) {
      Matrices low[2], high[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int w = word + i;
        const Unpacked x = unpack_upper(upper.low[w], upper.high[w], 4 * w, 2);
        const Unpacked y = unpack_lower(lower.low[w], lower.high[w], 4 * w, 2);
        low[i] = {{x.low[0], y.low[0], x.low[1], y.low[1]}};
        high[i] = {{x.high[0], y.high[0], x.high[1], y.high[1]}};
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const int chunk = 16 * round + word / 2;
        const auto b_low = load_as<uint4>(q.at(tile, chunk));
        const auto b_high = load_as<uint4>(q.at(tile, chunk + 2));
        mma<false>(dots[0][tile], low[0], b_low.x, b_low.y);
        mma<false>(dots[1][tile], high[0], b_high.x, b_high.y);
        mma<false>(dots[0][tile], low[1], b_low.z, b_low.w);
        mma<false>(dots[1][tile], high[1], b_high.z, b_high.w);
      }
    }
  }
}

// The transposed weights of a tile, as B fragments.
template <int kTiles>
struct Weights {
  Pair pair[kTiles][2];
};

template <int kDim, int kTiles>
using OutputTiles = Accumulator[kDim / 16][kTiles];

template <bool kIsBf16, int kTiles>
FATATTN_DEVICE void weigh(Accumulator (&sums)[kTiles], const Matrices& values,
                          const Weights<kTiles>& p) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    mma<kIsBf16>(sums[tile], values, p.pair[tile][0], p.pair[tile][1]);
  }
}

// Rows g and g + 8 of output tile i are channels 16i + g and 16i + g + 8.
template <Type kFormat, int kDim, int kTiles>
FATATTN_DEVICE void weigh_16bit(OutputTiles<kDim, kTiles>& output, int v, const Weights<kTiles>& p) {
#pragma unroll
  for (int i = 0; i < kDim / 16; ++i) {
    const Matrices a = load_matrices_transposed(further(v, 2 * i));
    weigh<kFormat == Type::kBf16>(output[i], a, p);
  }
}

// Rows g and g + 8 of output tile i are channels 16i + 2g and 16i + 2g + 1.
template <Type kFormat, int kDim, int kTiles>
FATATTN_DEVICE void weigh_fp8(OutputTiles<kDim, kTiles>& output, int v, const Weights<kTiles>& p) {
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
// Rows g and g + 8 of output tile i are channels `share.channel() + i` and 16 more.
template <Type kFormat, int kDim, int kTiles>
FATATTN_DEVICE void weigh_blocks(OutputTiles<kDim, kTiles>& output, const TileRows& rows, int v,
                                 const Weights<kTiles>& p) {
  const BlockShare<kDim, 8> share(fragment_row());
  using Slice = BlockSlice<kFormat, share.kWords>;
  const auto slice = [&](int key) {
    return Slice(v + key * rows.pitch + rows.lead(2 * fragment_column() + key), share.first_channel,
                 0x3210);
  };
  const Slice keys[2][2] = {{slice(0), slice(1)}, {slice(8), slice(9)}};
  const Centring<kFormat> centring(true);
  const BlockUnpacker<kFormat> unpack[2] = {{centring, keys[0][0], keys[0][1], 0},
                                            {centring, keys[1][0], keys[1][1], 0}};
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
      x[half] = unpack[half](low, high, i, 1);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      weigh<false>(output[i + j], {{x[0].low[j], x[0].high[j], x[1].low[j], x[1].high[j]}}, p);
    }
  }
}

}  // namespace fatattn::kernels
