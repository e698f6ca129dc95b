// Sets memory to work before anything has been planned. Each warp guesses that the batch is dealt,
// and asks L2 for its first tiles. A wrong guess, or a stale one, costs only bandwidth.
#pragma once

#include "fatkernels/ptx/copy.cuh"
#include "ops/attention/decode/lean/params.h"

namespace fatattn::kernels::lean {

using namespace fk::ptx;

// Lanes 0-15 take the rows of K, and lanes 16-31 those of V.
template <int kDim, Type kFormat>
FK_DEVICE void prefetch_first_tiles(const LeanParams& params) {
  const auto& [problem, split, config] = params.decode;
  const int32_t request = blockIdx.z;
  const auto first_key = [](int tile) -> int32_t {
    return (blockIdx.x + (threadIdx.x / kWarpSize + tile * warp_count()) * gridDim.x) * kTileKeys;
  };
  const int32_t entry = config.page_size.quotient(first_key(lane_id()));
  const uint32_t pages =
      peek_if(entry <= params.lean.last_page, problem.page_table.entry(entry, request), 0);
  const uint32_t max_keys = uint32_t(problem.max_keys);
  const uint32_t length =
      peek_if(bool(problem.kv_lens), problem.kv_lens.entry(request, 0), max_keys);

  const bool is_k = lane_id() < kTileKeys;
  const auto own = [is_k](auto of_k, auto of_v) { return is_k ? of_k : of_v; };
  const Rows &k = problem.k, &v = problem.v;
  const char* head = own(k.data, v.data) + offset_of(config.row_blocks.quotient(blockIdx.y),
                                                     own(k.head_stride, v.head_stride));
  const int row_bytes = own(config.k.row_bytes, config.v.row_bytes);
#pragma unroll 1
  for (int tile = 0; tile < params.lean.prefetch_tiles; ++tile) {
    const int32_t key = first_key(tile) + lane_id() % kTileKeys;
    const uint32_t page = fk::min(__shfl_sync(kAllLanes, pages, tile), uint32_t(problem.pages - 1));
    const char* row =
        stepped(head, config.page_size.remainder(key),
                own(int32_t(k.token_stride), int32_t(v.token_stride))) +
        offset_of(problem.page_table ? page : request, own(k.outer_stride, v.outer_stride));
#pragma unroll
    for (int offset = 0; offset < most_row_bytes(kFormat, kDim); offset += 128) {
      prefetch_line_if(uint32_t(key) < fk::min(length, max_keys) && offset < row_bytes,
                       row + offset);
    }
  }
}

}  // namespace fatattn::kernels::lean
