// What one MLA block works on: segment after segment of the batch's keys, for some rows.
#pragma once

#include "core/mla.h"
#include "device/copy.cuh"
#include "kernels/common/meeting.cuh"
#include "kernels/common/schedule.cuh"

namespace fatattn::kernels::mla {

// There is much to join, and there are registers for it.
using MlaMeeting = MeetingOf<16, kLatentDim / (4 * kWarpSize)>;

// A short call waits for its lengths, its pages and its queries in turn. This has them all on their
// way at once, a line for each thread. L2 is coherent, so the kernel before may still be writing.
FATATTN_DEVICE void prefetch_inputs(const MlaParams& params) {
  const AttentionProblem& problem = params.problem;
  const uint32_t line = threadIdx.x * gridDim.x + blockIdx.x;
  const auto prefetch = [&](const char* first, uint32_t lines) {
    if (line < lines) prefetch_line(first + 128 * line);
  };
  prefetch(problem.kv_lens.data, params.shape.length_lines);
  prefetch(problem.page_table.data, params.shape.table_lines);
  prefetch(problem.q.data, params.shape.query_lines);
}

// It lives in shared memory.
struct MlaBlock {
  WorkQueue queue;
  Work work;
  int first_row, rows;  // no rows: the block has finished
  MlaMeeting meeting;

  FATATTN_DEVICE KeyRange<int32_t> keys() const { return work.segment.keys; }

  // Rows past the end repeat the last one, and are never written.
  FATATTN_DEVICE QueryHead row(const MlaShape& shape, int index) const {
    const int32_t packed = first_row + smaller(index, rows - 1);
    return {shape.heads.quotient(packed), shape.heads.remainder(packed)};
  }

  FATATTN_DEVICE const char* query(const MlaShape& shape, const Rows& q, int index) const {
    const QueryHead own = row(shape, index);
    return q.at(work.request.index, work.request.first_query + own.query, own.head);
  }

  FATATTN_DEVICE Destination destination(const MlaParams& params, int index) const {
    const auto [query, head] = row(params.shape, index);
    return {params.split.record(params.problem, query, head),
            RowTarget(params.problem, work.request, query, head, -kInfinity)};
  }

  // The whole block calls this. `attend()` must write a segment's results or partial records.
  // The first warp must be in a caller that `plans`.
  template <bool kPlans, class Attend>
  FATATTN_DEVICE void for_each_segment(const MlaParams& params, Attend attend) {
#pragma unroll 1
    for (bool is_first = true;; is_first = false) {
      if (kPlans && warp_id() == 0) advance(params, is_first);
      __syncthreads();
      if (uniform(rows) == 0) return;
      if (kPlans && threadIdx.x == 0) meeting.open(meeting.peek());
      attend();
      if (uniform(work.segment.slots.count > 1)) {
        meeting.join(params.problem, params.split, work.segment.slots,
                     [&](int index) { return destination(params, index); });
      }
      __syncthreads();
    }
  }

 private:
  FATATTN_DEVICE void advance(const MlaParams& params, bool from_start) {
    const auto& [problem, split, shape] = params;
    const auto requests = [&](int32_t index) { return params.problem.request(index); };
    WorkQueue own_queue = queue;
    if (from_start)
      own_queue.start(problem, split, shape.row_blocks.quotient(blockIdx.x), requests);
    const int own_first_row = shape.row_blocks.remainder(blockIdx.x) * shape.block_rows;
    Work next{};
    int row_count = 0;
#pragma unroll 1
    while (row_count == 0 && own_queue.has_more(problem)) {
      if (!own_queue.take(problem, split, requests, next)) continue;
      row_count =
          clamped(next.request.queries * problem.heads - own_first_row, 0, shape.block_rows);
    }
    __syncwarp();
    if (lane_id() != 0) return;
    queue = own_queue;
    work = next;
    first_row = own_first_row;
    rows = row_count;
    if (rows == 0) return;
    const Segment& segment = next.segment;
    meeting = MlaMeeting(problem, split, segment.slots, destination(params, 0).record, segment.part,
                         segment.slots.count, rows);
  }
};

}  // namespace fatattn::kernels::mla
