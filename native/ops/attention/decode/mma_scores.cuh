// scores^T (16 keys x 8 rows) = K Q^T, for each kind of K. The operands are swapped so that a GQA
// group fills the narrow side of the instruction. kTiles counts groups of eight rows.
//
// Queries are staged in fragment order: for every 32 channels, lane (g, t) reads 16 bytes of row g,
// which are its B fragments for two steps. With 16-bit keys those are channels 2t, 2t + 8, 2t + 16
// and 2t + 24, each with the next. With narrower keys they are 4t..4t + 3 and the same 16 further.
#pragma once

#include "fatkernels/ptx/mma.cuh"
#include "ops/attention/decode/tile.cuh"
#include "ops/attention/decode/unpack.cuh"

namespace fatattn::kernels {

// Stages the four pairs of one vec8 of a query.
FK_DEVICE void stage_vec8(char* row, int vec8, bool keys_are_16bit, const Pair (&pairs)[4]) {
  const int quarter = vec8 % 4;
  char* first =
      row + vec8 / 4 * 64 + (keys_are_16bit ? 4 * quarter : quarter % 2 * 32 + quarter / 2 * 8);
  const int step = keys_are_16bit ? 16 : 4, double_step = keys_are_16bit ? 32 : 16;
#pragma unroll
  for (int i = 0; i < 4; ++i) store_as(first + i % 2 * step + i / 2 * double_step, pairs[i]);
}

// A lane's place in the staged queries.
template <int kDim>
struct QueryTile {
  int offset;  // of row g, plus 16t

  FK_DEVICE const char* row(int tile) const {
    return shared_at(offset + 8 * tile * mma_query_pitch(kDim));
  }
  FK_DEVICE uint4 fragments(int tile, int group) const {
    return load_as<uint4>(row(tile) + 64 * group);
  }

  // For blocks, a row's padding holds each block's mean query as two fp16 terms.
  static FK_DEVICE int mean_offset(int block) { return 2 * kDim + block % 4 * 16 + block / 4 * 4; }
  FK_DEVICE uint2 means(int tile) const { return load_as<uint2>(row(tile) + 2 * kDim); }
};

template <int kTiles>
struct Dots {
  Accumulator tile[kTiles];
};

// Groups of 32 channels to unroll. Beside many accumulators, ptxas would move so many loads up that
// it then had to spill.
template <int kDim, int kTiles>
constexpr int kUnrolledGroups = kTiles > 2            ? 1
                                : kDim * kTiles > 128 ? 2
                                                      : kDim / 32;

// `keys_at` gives the two A fragments of a group of 32 channels.
template <bool kIsBf16, int kDim, int kTiles, class KeysAt>
FK_DEVICE void dot_plain(Dots<kTiles>& dots, QueryTile<kDim> q, KeysAt keys_at) {
#pragma unroll(kUnrolledGroups<kDim, kTiles>)
  for (int group = 0; group < kDim / 32; ++group) {
    Matrices first, second;
    keys_at(group, first, second);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint4 b = q.fragments(tile, group);
      mma<kIsBf16>(dots.tile[tile], first, b.x, b.y);
      mma<kIsBf16>(dots.tile[tile], second, b.z, b.w);
    }
  }
}

// The address that a lane gives ldmatrix for the first two chunks of 16 rows.
FK_DEVICE int lane_start(int tile, int row_bytes) {
  return tile + swizzled(fk::max(row_bytes, 128), lane_id() % 16, lane_id() / 16);
}

template <Type kFormat, int kDim, int kTiles>
FK_DEVICE void dot_16bit(Dots<kTiles>& dots, int tile, QueryTile<kDim> q) {
  const int k = lane_start(tile, 2 * kDim);
  dot_plain<kFormat == Type::kBf16>(dots, q, [k](int group, Matrices& first, Matrices& second) {
    first = load_matrices(further(k, 4 * group));
    second = load_matrices(further(k, 4 * group + 2));
  });
}

template <Type kFormat, int kDim, int kTiles>
FK_DEVICE void dot_fp8(Dots<kTiles>& dots, int tile, QueryTile<kDim> q) {
  const int k = lane_start(tile, kDim);
  const auto unpacked = [](uint32_t upper, uint32_t lower) {
    return Matrices{{unpack_fp8<kFormat, 0, 1>(upper), unpack_fp8<kFormat, 0, 1>(lower),
                     unpack_fp8<kFormat, 2, 3>(upper), unpack_fp8<kFormat, 2, 3>(lower)}};
  };
  dot_plain<false>(dots, q, [&](int group, Matrices& first, Matrices& second) {
    const auto [raw] = load_matrices(further(k, 2 * group));
    first = unpacked(raw[0], raw[1]);
    second = unpacked(raw[2], raw[3]);
  });
}

// The tensor cores see only the unsigned levels, so nothing is rounded. Each block's scale applies
// to its fp32 sum, and one more product adds the zero points or minima of all the blocks. The
// result is in units of kLevel.
template <Type kFormat, int kDim, int kTiles, class Tile>
FK_DEVICE void dot_blocks(Dots<kTiles>& dots, const Tile& keys, QueryTile<kDim> q) {
  constexpr int kBlocks = kDim / kBlockChannels, kBytes = block_bytes(kFormat);
  const int t = fragment_column();
  const int rows[] = {keys.k_row(fragment_row(), kFormat), keys.k_row(fragment_row() + 8, kFormat)};
#pragma unroll(kUnrolledGroups<kDim, kTiles>)
  for (int block = 0; block < kBlocks; ++block) {
    const BlockLevels<kFormat, Tile::kHasAlignedWords> upper(rows[0], block, t),
        lower(rows[1], block, t);
    const Matrices low{{upper.low[0], lower.low[0], upper.low[1], lower.low[1]}};
    const Matrices high{{upper.high[0], lower.high[0], upper.high[1], lower.high[1]}};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const uint4 b = q.fragments(tile, block);
      Accumulator sum = {};
      mma<false>(sum, low, b.x, b.y);
      mma<false>(sum, high, b.z, b.w);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& total = dots.tile[tile].value[i];
        total = fmaf(sum.value[i], i < 2 ? upper.scale : lower.scale, total);
      }
    }
  }

  // Lane t brings blocks t and t + 4, twice each, to meet the two terms of their mean query.
  Matrices offsets{};
#pragma unroll
  for (int i = 0; i < (kBlocks > 4 ? 4 : 2); ++i) {
    const int at =
        rows[i % 2] + (t % kBlocks + i / 2 * 4) * kBytes + (has_minimum(kFormat) ? 2 : 0);
    if (t < kBlocks) offsets.pair[i] = load_as<uint16_t>(shared_at(at)) * 0x10001u;
  }
  constexpr float kOffsetFactor =
      kLevel * kBlockChannels * (has_minimum(kFormat) ? 1 : -zero_level(kFormat));
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const uint2 b = q.means(tile);
    Accumulator sum = {};
    mma<false>(sum, offsets, t < kBlocks ? b.x : 0, kBlocks > 4 ? b.y : 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& total = dots.tile[tile].value[i];
      total = fmaf(sum.value[i], kOffsetFactor, total);
    }
  }
}

}  // namespace fatattn::kernels
