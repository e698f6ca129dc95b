// (I + L)^-1 for a strictly lower matrix of 16 or 32 rows, by one warp.
//
// The inverses of neighbouring diagonal blocks give the next larger one: its corner is
// -T_bottom L_corner T_top. That is forward substitution by blocks. Unlike a power series, it makes
// nothing larger than the result, so parallel keys cancel nothing.
#pragma once

#include "ops/kda/chunked/chunk.cuh"

namespace fatattn::kernels::kda {

// The elements (row, column) of a block for which `keeps` holds. The rest may be NaN.
template <class Keeps>
FK_DEVICE Block only(Block block, Keeps keeps) {
  const int lane = fresh_lane_id(), row = lane / 4, column = lane % 4 * 2;
  return {keeps(row, column) ? block.x : 0, keeps(row, column + 1) ? block.y : 0};
}

FK_DEVICE Block operator*(Block block, float factor) {
  return {block.x * factor, block.y * factor};
}

FK_DEVICE Block operator*(Block a, Block b) { return {a.x * b.x, a.y * b.y}; }
FK_DEVICE Block operator-(Block a, Block b) { return {a.x - b.x, a.y - b.y}; }

// x y^T
FK_DEVICE Block times_transposed(Block x, Block y) {
  Accumulator product{};
  mma_tf32(product, x, {}, y);
  return upper_block(product) * kTf32Unbias;
}

// Products take their second factor transposed, so the inverse is kept both ways.
struct BlockInverse {
  Block plain, transposed;

  // Reads only below the diagonal.
  FK_DEVICE explicit BlockInverse(Block lower) {
    const Block identity = only({kTf32Unbias, kTf32Unbias}, [](int i, int j) { return i == j; });
    const Block pairs = only(lower, [](int i, int j) { return i % 2 && j == i - 1; });
    const float from_next_row = __shfl_xor_sync(kAllLanes, pairs.x, 4);
    plain = identity - pairs;
    transposed = identity - Block{0, from_next_row};
#pragma unroll
    for (int size = 2; size < 8; size *= 2) {
      const Block corners =
          only(lower, [&](int i, int j) { return i / size % 2 && j / size == i / size - 1; });
      const Block half_way = times_transposed(transposed, corners);
      transposed = transposed - times_transposed(half_way, plain);
      plain = plain - times_transposed(plain, half_way);
    }
  }
};

// Both `lower` and the results are scaled by kTf32Unbias.
struct TriangleInverse {
  Triangle plain;
  Triangle transposed;  // its corner is above the diagonal

  FK_DEVICE explicit TriangleInverse(const Triangle& lower) {
    const BlockInverse top(lower.top), bottom(lower.bottom);
    const Block half_way = times_transposed(top.transposed, lower.corner);
    plain = {top.plain, times_transposed(bottom.plain, half_way) * -1, bottom.plain};
    transposed = {top.transposed, times_transposed(half_way, bottom.plain) * -1, bottom.transposed};
  }
};

// The blocks of a 32 x 32 matrix. Those above the diagonal are not used.
struct LongTriangle {
  Block at[4][4];

  FK_DEVICE Triangle triangle(int first) const {
    return {at[first][first], at[first + 1][first], at[first + 1][first + 1]};
  }
  FK_DEVICE void set_triangle(int first, const Triangle& given) {
    at[first][first] = given.top;
    at[first + 1][first] = given.corner;
    at[first + 1][first + 1] = given.bottom;
  }
};

FK_DEVICE LongTriangle inverse_of_identity_plus(const LongTriangle& lower) {
  const TriangleInverse top(lower.triangle(0)), bottom(lower.triangle(2));
  Accumulator half_way[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    mma_tf32(half_way[i], top.transposed.top, {}, lower.at[2 + i][0]);
    mma_tf32(half_way[i], top.transposed.corner, top.transposed.bottom, lower.at[2 + i][1]);
  }
  LongTriangle inverse;
  inverse.set_triangle(0, top.plain);
  inverse.set_triangle(2, bottom.plain);
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const auto column = [&](int i) {
      return (j ? lower_block(half_way[i]) : upper_block(half_way[i])) * kTf32Unbias;
    };
    Accumulator corner{};
    mma_tf32(corner, bottom.plain.top, bottom.plain.corner, column(0));
    mma_tf32(corner, {}, bottom.plain.bottom, column(1));
    inverse.at[2][j] = upper_block(corner) * -kTf32Unbias;
    inverse.at[3][j] = lower_block(corner) * -kTf32Unbias;
  }
  return inverse;
}

}  // namespace fatattn::kernels::kda
