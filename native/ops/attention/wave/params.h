// What the host tells the one-wave kernels. They are for small batches on Hopper, where starting
// and combining take as long as the keys do. Each block takes one part of one request.
//
// The grid is streams x ranges. A stream is one KV head and one block of its rows.
#pragma once

#include "fatkernels/ptx/tensor_map.h"
#include "ops/attention/common/split.h"

namespace fatattn {

constexpr int kMostWaveRequests = kWarpSize;  // a lane has each
constexpr int kMostWaveRanges = 256;          // that two rounds of merged_records take
constexpr int kMostWaveStages = 5;
constexpr int kTilesPerPart = 2;  // for each so many, a request may get a further part
constexpr int kWaveHeaderBytes = 1024;
constexpr int kCellChannels = 64;  // of one row; parts are combined a cell at a time

struct WaveVariant {
  int dim;
  int keys;        // in a tile
  int group_rows;  // of a warpgroup, or of all that compute
  int groups;      // the most that have rows
  int threads;
  int key_slabs, value_slabs;
  int query_bytes;  // for each group, with whatever else it keeps in shared memory

  FK_HD constexpr int stage_bytes() const { return (key_slabs + value_slabs) * keys * 128; }
  FK_HD constexpr int row_cells() const { return ceil_div(dim, kCellChannels); }
};

// A kernel is 2 * variant + is_bf16.
constexpr WaveVariant kWaveVariants[] = {
    {64, 128, 64, 3, 384, 1, 1, 8 << 10},
    {96, 64, 64, 3, 384, 2, 2, 16 << 10},
    {128, 64, 64, 3, 384, 2, 2, 16 << 10},
    {256, 32, 64, 2, 256, 4, 4, 32 << 10},
};

// Its rope channels are loaded as values are.
constexpr WaveVariant kLatentWave{kLatentDim, 32, 16, 1, 384, 8, 1, 30 << 10};

// Parameters are read a line at a time, and each line takes 115 clocks. Hence the narrow strides.
struct WaveRows {
  char* data;
  uint32_t outer_stride, token_stride, head_stride;
  int32_t bytes;

  FK_HD char* at(uint32_t outer, uint32_t token, uint32_t head) const {
    return data + uint64_t{outer} * outer_stride + uint64_t{token} * token_stride +
           uint64_t{head} * head_stride;
  }
};

// In the order of their first use.
struct WaveParams {
  const char *kv_lens, *cu_seqlens_q, *page_table;  // of int32, or null
  uint32_t table_stride;
  int32_t batch, max_keys, max_queries, all_queries;
  int32_t planned_queries, window_left, window_right;
  int32_t block_rows;
  uint32_t last_page;
  Divisor page_size, group, row_blocks;
  int32_t stages, stages_offset;
  WaveRows q, cache[2], q_rope;
  uint64_t l2_policy;
  float scale;

  // A block's slot is a line for its request's count of arrivals, each row's state, and the sums.
  uint32_t slot_bytes, sums_offset;
  char* slots;
  WaveRows out, lse;
  HeadValues sinks;
  TensorMap maps[2];  // of the cache
};

constexpr int kSlotAlignment = 128, kSlotStatesOffset = kSlotAlignment;

}  // namespace fatattn
