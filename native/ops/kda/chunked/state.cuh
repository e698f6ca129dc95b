// A warp's rows of the state, in fp32 accumulators. Rounded to bf16 they are A operands as they
// lie.
#pragma once

#include "ops/kda/chunked/chunk.cuh"

namespace fatattn::kernels::kda {

// A matrix in global memory: a caller's state, or one in the workspace. Null data is none.
struct StoredState {
  char* data;
  int64_t row_stride;
  int rows, channels;
  bool is_bf16;

  static FK_DEVICE StoredState of_caller(const KdaProblem& problem, const Rows& states,
                                         const Work& work) {
    return {states ? states.at<int64_t>(work.segment.slot, 0, work.head) : nullptr,
            states.token_stride, problem.value_dim(), problem.dim(),
            states.layout.format == Type::kBf16};
  }

  static FK_DEVICE StoredState in_workspace(float* data, int rows, int channels) {
    return {reinterpret_cast<char*>(data), 4 * channels, rows, channels, false};
  }
};

// Rows are independent, so their order is free. A lane's are neighbours, and it moves its values
// and outputs for a token in one access.
template <int kDim, int kRows>
struct StateTiles {
  static constexpr int kTiles = kRows / 16, kLaneRows = kRows / 8;

  Accumulator tiles[kTiles][kDim / 8];

  // Calls action(row within the lane's, channel, its value, the next channel's).
  template <class Action>
  FK_DEVICE void for_each_pair(Action action) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
#pragma unroll
      for (int vec8 = 0; vec8 < kDim / 8; ++vec8) {
        float* pair = tiles[row / 2][vec8].value + row % 2 * 2;
        action(row, kVec8 * vec8 + 2 * fragment_column(), pair[0], pair[1]);
      }
    }
  }

  FK_DEVICE void set_identity(int first_row) {
    for_each_pair([&](int row, int channel, float& x, float& y) {
      x = first_row + row == channel;
      y = first_row + row == channel + 1;
    });
  }

  FK_DEVICE void scale(float factor) {
    for_each_pair([&](int, int, float& x, float& y) { x *= factor, y *= factor; });
  }

  FK_DEVICE void clear() {
    for_each_pair([](int, int, float& x, float& y) { x = y = 0; });
  }

  FK_DEVICE void load(const StoredState& from, int first_row) {
    clear();
    if (from.is_bf16) {
      for_each_stored<Words<4>>(from, first_row, [](char* source, float& x, float& y) {
        const float2 pair = unpack<true>(load_once<Words<4>>(source).word[0]);
        x = pair.x, y = pair.y;
      });
    } else {
      for_each_stored<Words<8>>(from, first_row, [](char* source, float& x, float& y) {
        const auto pair = bit_cast<float2>(load_once<Words<8>>(source));
        x = pair.x, y = pair.y;
      });
    }
  }

  FK_DEVICE void store(const StoredState& to, int first_row) {
    if (to.is_bf16) {
      for_each_stored<Words<4>>(
          to, first_row, [](char* target, float x, float y) { store_as(target, pack_bf16(x, y)); });
    } else {
      for_each_stored<Words<8>>(
          to, first_row, [](char* target, float x, float y) { store_as(target, float2{x, y}); });
    }
  }

  template <class StoredPair, class Action>
  FK_DEVICE void for_each_stored(const StoredState& stored, int first_row, Action action) {
    const int vec8s = stored.data && first_row < stored.rows ? stored.channels / kVec8 : 0;
    char* first =
        stored.data + first_row * stored.row_stride + fragment_column() * sizeof(StoredPair);
#pragma unroll
    for (int vec8 = 0; vec8 < kDim / 8; ++vec8) {
      if (vec8 >= vec8s) continue;
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        float* pair = tiles[row / 2][vec8].value + row % 2 * 2;
        action(first + row * stored.row_stride + 4 * vec8 * sizeof(StoredPair), pair[0], pair[1]);
      }
    }
  }

  // Channels 16 * step and on, of one tile of rows.
  FK_DEVICE Matrices operand(int tile, int step) const {
    const float *low = tiles[tile][2 * step].value, *high = tiles[tile][2 * step + 1].value;
    return {{pack_bf16(low[0], low[1]), pack_bf16(low[2], low[3]), pack_bf16(high[0], high[1]),
             pack_bf16(high[2], high[3])}};
  }

  FK_DEVICE void decay(int step, float4 factors) {
#pragma unroll
    for (auto& row : tiles) {
      float *low = row[2 * step].value, *high = row[2 * step + 1].value;
      low[0] *= factors.x, low[1] *= factors.y, low[2] *= factors.x, low[3] *= factors.y;
      high[0] *= factors.z, high[1] *= factors.w, high[2] *= factors.z, high[3] *= factors.w;
    }
  }
};

}  // namespace fatattn::kernels::kda
