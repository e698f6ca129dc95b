// What one decode block works on: a segment of one request's keys, for some rows of one KV head.
#pragma once

#include "ops/attention/common/combiner.cuh"
#include "ops/attention/common/tile_scheduler.cuh"
#include "ops/attention/decode/params.h"

namespace fatattn::kernels {

// By value: a choice between two addresses would keep the parameters in memory.
template <class T>
FK_DEVICE T either(bool takes_first, const T& first, const T& second) {
  struct Bits {
    uint32_t word[sizeof(T) / 4];
  };
  auto words = bit_cast<Bits>(first);
  const auto others = bit_cast<Bits>(second);
#pragma unroll
  for (size_t i = 0; i < sizeof(T) / 4; ++i) {
    const uint32_t own = words.word[i], other = others.word[i];
    words.word[i] = takes_first ? own : other;
  }
  return bit_cast<T>(words);
}

// Finds a lane's row of a tile, in K or in V.
class alignas(16) RowFinder {
 public:
  RowFinder() = default;
  FK_DEVICE RowFinder(const AttentionProblem& problem, const Rows& cache, const Work& work,
                      int kv_head)
      : base_(
            cache.at(problem.page_table ? 0 : work.request.index, work.request.first_key, kv_head)),
        token_stride_(cache.token_stride),
        page_stride_(problem.page_table ? cache.outer_stride : 0),
        table_(problem.page_table.data +
               offset_of(work.request.index, problem.page_table.row_stride)),
        last_key_(work.keys.end - 1) {}

  // The low half of an int64 entry is the whole page number, since a pool has under 2^31 pages.
  FK_DEVICE const char* table_entry(const DecodeParams& params, int32_t first_key) const {
    return table_ + offset_of(params.config.page_size.quotient(key(first_key)),
                              params.problem.page_table.stride);
  }

  // Without a page table, `page` may be anything.
  FK_DEVICE const char* address(const DecodeParams& params, int32_t first_key,
                                uint32_t page) const {
    return base_ + offset_of(params.config.page_size.remainder(key(first_key)), token_stride_) +
           offset_of(fk::min(page, uint32_t(params.problem.pages - 1)), page_stride_);
  }

 private:
  FK_DEVICE int32_t key(int32_t first_key) const {
    return fk::min(first_key + lane_id() % kTileKeys, last_key_);
  }

  const char* base_;
  int64_t token_stride_, page_stride_;
  const char* table_;
  int32_t last_key_;
};

// Where the rows of K or of V go in a stage.
struct alignas(16) RowPlacing {
  int32_t first_row, pitch;
  int32_t swizzle_mask;
  int32_t bytes;  // to copy in whole chunks
};

// It lives in shared memory, which spares the main loop's registers, and the first warp alone
// advances it.
struct DecodeBlock {
  TileScheduler scheduler;
  Work work;
  int kv_head;
  int first_row, rows;  // no rows: the block has finished
  Combiner combiner;
  RowFinder finders[2];  // for K and for V
  RowPlacing placings[2];

  // The batch's requests, if `caches_requests`.
  FK_DEVICE SplitRequest* cached_requests() {
    return reinterpret_cast<SplitRequest*>(reinterpret_cast<char*>(this) + kDecodeBlockBytes);
  }

  // Takes the next segment in which this block has rows; with `from_start`, the first.
  template <int kRows>
  FK_DEVICE void advance(const DecodeParams& params, bool from_start) {
    const auto& [problem, split, config] = params;
    const auto requests = [&](int32_t index) {
      return params.config.caches_requests ? cached_requests()[index]
                                           : params.problem.request(index);
    };
    TileScheduler own_scheduler = scheduler;
    if (from_start)
      own_scheduler.start(problem, split, config.blocks_per_part.quotient(blockIdx.x), requests);
    const int index = config.blocks_per_part.remainder(blockIdx.x);
    const int own_head = config.row_blocks.quotient(index);
    const int own_first_row = config.row_blocks.remainder(index) * kRows;
    Work next{};  // left undefined, it would hold registers through the whole kernel
    Work::RowRange own_rows{};
#pragma unroll 1
    while (own_rows.count == 0 && own_scheduler.has_more(problem)) {
      if (!own_scheduler.take(problem, split, requests, next, config.run_keys)) continue;
      own_rows = next.rows(config.group.value(), own_first_row, kRows);
    }
    __syncwarp();
    if (lane_id() < 2) {
      const DecodeTile tile = either(lane_id(), config.v, config.k);
      finders[lane_id()] = {problem, either(lane_id(), problem.v, problem.k), next, own_head};
      placings[lane_id()] = {lane_id() * kTileKeys * config.k.pitch, tile.pitch,
                             tile.is_swizzled ? 0x70 : 0, tile.is_awkward ? 0 : tile.copy_bytes};
    }
    if (lane_id() != 0) return;
    scheduler = own_scheduler;
    work = next;
    kv_head = own_head;
    first_row = own_rows.first;
    rows = own_rows.count;
  }

  // Rows past the end repeat the last one, and are never written.
  FK_DEVICE int query(const DecodeConfig& config, int row) const {
    return config.group.quotient(first_row + fk::min(row, rows - 1));
  }
  FK_DEVICE int head(const DecodeConfig& config, int row) const {
    return kv_head * config.group.value() +
           config.group.remainder(first_row + fk::min(row, rows - 1));
  }
};

}  // namespace fatattn::kernels
