// What one decode block works on: a segment of one request's keys, for some rows of one KV head.
#pragma once

#include "core/kernel_shapes.h"
#include "kernels/common/schedule.cuh"

namespace fatattn::kernels {

using DecodeParams = AttentionParams<DecodeShape>;

// It lives in shared memory, and the first warp alone advances it.
struct DecodeBlock {
  WorkQueue queue;
  Work work;
  int kv_head;
  int first_row, rows;  // no rows: the block has finished
  int verdict;          // for the meeting

  // The batch's requests, if `stashes_requests`.
  FATATTN_DEVICE SplitRequest* stash() {
    return reinterpret_cast<SplitRequest*>(reinterpret_cast<char*>(this) + kDecodeBlockBytes);
  }

  // Takes the next segment in which this block has rows; with `from_start`, the first.
  template <int kRows>
  FATATTN_DEVICE void advance(const DecodeParams& params, bool from_start) {
    const auto& [problem, split, shape] = params;
    const auto requests = [&](int32_t index) {
      return params.shape.stashes_requests ? stash()[index] : params.problem.request(index);
    };
    DecodeBlock next;
    next.queue = queue;
    if (from_start) {
      next.queue.start(problem, split, shape.blocks_per_part.quotient(blockIdx.x), requests);
    }
    const int index = shape.blocks_per_part.remainder(blockIdx.x);
    next.kv_head = shape.row_blocks.quotient(index);
    next.first_row = shape.row_blocks.remainder(index) * kRows;
    next.rows = 0;
#pragma unroll 1
    while (next.rows == 0 && next.queue.has_more(problem)) {
      if (!next.queue.take(problem, split, requests, next.work)) continue;
      const int all_rows = next.work.request.queries * shape.group.value();
      next.rows = clamped(all_rows - next.first_row, 0, kRows);
    }
    __syncwarp();
    if (lane_id() == 0) *this = next;
  }

  // Rows past the end repeat the last one, and are never written.
  FATATTN_DEVICE int query(const DecodeShape& shape, int row) const {
    return shape.group.quotient(first_row + smaller(row, rows - 1));
  }
  FATATTN_DEVICE int head(const DecodeShape& shape, int row) const {
    return kv_head * shape.group.value() +
           shape.group.remainder(first_row + smaller(row, rows - 1));
  }
};

}  // namespace fatattn::kernels
