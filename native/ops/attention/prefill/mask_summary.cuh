// Reads a mask once, rather than once for each head that shares it; see MaskSummary.
#pragma once

#include "fatkernels/ptx/grid.cuh"
#include "ops/attention/prefill/params.h"

namespace fatattn::kernels::prefill {

using namespace fk::ptx;

FK_DEVICE int flags_of(bool is_seen, bool is_altered) {
  return (is_seen ? MaskSummary::kSomeSeen : 0) | (is_altered ? MaskSummary::kSomeAltered : 0);
}

// For one warp. Sixteen lanes take the chunks of a row that cover the cell. An entry that they add
// to it can only cost time.
FK_DEVICE int chunk_flags(const PrefillParams& params, int32_t request, int kv_head,
                          KeyRange<int32_t> queries, KeyRange<int32_t> keys) {
  constexpr int kRowThreads = 16, kRows = kWarpSize / kRowThreads, kLoads = 8;
  const AttentionProblem& problem = params.problem;
  const Mask& mask = problem.mask;
  uint32_t shown = queries.end > mask.queries || keys.end > mask.keys, changed = 0;
  const int32_t last = fk::min(queries.end, int32_t(mask.queries)) - 1, size = int(mask.key_stride);
  const int32_t end = keys.begin < keys.end ? fk::min(keys.end, int32_t(mask.keys)) * size : 0;
  for (int32_t at = (keys.begin * size / 16 + lane_id() % kRowThreads) * 16; at < end;
       at += 16 * kRowThreads) {
    for (int head = 0; head < (mask.head_stride ? problem.group : 1); ++head) {
      for (int32_t first = queries.begin + lane_id() / kRowThreads; first <= last;
           first += kLoads * kRows) {
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const char* row = mask.covered_row(request, kv_head * problem.group + head,
                                             fk::min(first + i * kRows, last));
#pragma unroll
          for (const uint32_t word : load_as<Words<16>>(row + at).word) {
            shown |= word ^ mask.hiding_word();
            changed |= word ^ mask.neutral_word();
          }
        }
      }
    }
  }
  return flags_of(__any_sync(kAllLanes, shown), __any_sync(kAllLanes, changed));
}

// A thread takes every 128th key of the cell, in all of its rows.
template <Type kType>
FK_DEVICE int mask_flags(const PrefillParams& params, int32_t request, int kv_head,
                         KeyRange<int32_t> queries, KeyRange<int32_t> keys) {
  const AttentionProblem& problem = params.problem;
  Mask mask = problem.mask;
  mask.type = kType;
  bool is_seen = queries.end > mask.queries || keys.end > mask.keys, is_altered = false;
  queries.end = fk::min(queries.end, int32_t(mask.queries));
  keys.end = fk::min(keys.end, int32_t(mask.keys));
  for (int32_t key = keys.begin + threadIdx.x; key < keys.end; key += kAidThreads) {
    for (int head = 0; head < (mask.head_stride ? problem.group : 1); ++head) {
#pragma unroll 8
      for (int32_t query = queries.begin; query < queries.end; ++query) {
        const float bias = mask.covered_bias(
            mask.covered_row(request, kv_head * problem.group + head, query), key);
        is_seen |= bias != -kInfinity;
        is_altered |= bias != 0;
      }
    }
  }
  return flags_of(__syncthreads_or(is_seen), __syncthreads_or(is_altered));
}

// The first `blocks` of the grid call this.
FK_DEVICE void summarize_mask(const PrefillParams& params, int blocks) {
  const auto& [problem, split, config] = params;
  const MaskSummary& summary = config.summary;
  const int step = config.cells_per_block();
  const bool leads = (config.has_mask_chunks ? lane_id() : threadIdx.x) == 0;
  for (int32_t cell = blockIdx.x * step + (config.has_mask_chunks ? warp_id() : 0);
       cell < summary.size(); cell += blocks * step) {
    const int32_t line = cell / summary.columns, stream = line / summary.row_blocks;
    const int32_t request = stream / summary.heads,
                  first_row = line % summary.row_blocks * config.block_rows.value();
    const int64_t width = int64_t{config.tile_keys.value()} << summary.tile_bits,
                  first_key = cell % summary.columns * width;
    const int32_t first_query = config.group.quotient(first_row);
    if (first_key >= problem.mask.keys || first_query >= problem.mask.queries) {
      if (leads) summary.cells[cell] = MaskSummary::kSomeSeen;
      continue;
    }
    KeyRange<int32_t> keys{int32_t(first_key),
                           int32_t(fk::min(first_key + width, problem.max_keys))};
    KeyRange<int32_t> queries{
        first_query, fk::min(config.group.ceil_quotient(first_row + config.block_rows.value()),
                             int32_t(split.max_queries))};
    const bool rows_are_alike =
        !problem.mask.query_stride && problem.mask.queries == problem.max_queries;
    if (summary.requests == problem.batch) {
      const SplitRequest own = problem.request(request);
      queries.end = rows_are_alike ? own.queries : fk::min(queries.end, own.queries);
      const auto visible = problem.visible(own, queries.begin, queries.end - 1);
      keys = {fk::max(keys.begin, visible.begin), fk::min(keys.end, visible.end)};
    }
    if (rows_are_alike) queries.end = 1;
    const int kv_head = stream % summary.heads;
    const Type type = problem.mask.type;
    const int flags =
        config.has_mask_chunks ? chunk_flags(params, request, kv_head, queries, keys)
        : type == Type::kBool  ? mask_flags<Type::kBool>(params, request, kv_head, queries, keys)
        : type == Type::kF16   ? mask_flags<Type::kF16>(params, request, kv_head, queries, keys)
        : type == Type::kBf16  ? mask_flags<Type::kBf16>(params, request, kv_head, queries, keys)
                               : mask_flags<Type::kF32>(params, request, kv_head, queries, keys);
    if (leads) summary.cells[cell] = uint8_t(flags);
  }
}

}  // namespace fatattn::kernels::prefill
