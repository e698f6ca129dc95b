// What runs before a tensor-core prefill kernel that has a mask.
#include "fatkernels/ptx/grid.cuh"
#include "fatkernels/ptx/variants.h"
#include "ops/attention/prefill/params.h"

namespace fatattn::kernels {

using namespace fk::ptx;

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
  for (int32_t key = keys.begin + threadIdx.x; key < keys.end; key += kSummaryThreads) {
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
  return (__syncthreads_or(is_seen) ? MaskSummary::kSomeSeen : 0) |
         (__syncthreads_or(is_altered) ? MaskSummary::kSomeAltered : 0);
}

// Reads the mask once, rather than once for each head that shares it. With no bound on the blocks,
// ptxas would spill on sm_86 and sm_89 to fit more of them.
__global__ void __launch_bounds__(kSummaryThreads, 8)
    prefill_summarize_mask(const FK_GRID_CONSTANT PrefillParams params) {
  const auto& [problem, split, config] = params;
  const MaskSummary& summary = config.summary;
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int32_t cell = blockIdx.x; cell < summary.size(); cell += gridDim.x) {
    const int32_t line = cell / summary.columns, stream = line / summary.row_blocks;
    const int32_t request = stream / summary.heads,
                  first_row = line % summary.row_blocks * config.block_rows.value();
    const int64_t width = int64_t{config.tile_keys.value()} << summary.tile_bits,
                  first_key = cell % summary.columns * width;
    const int32_t first_query = config.group.quotient(first_row);
    if (first_key >= problem.mask.keys || first_query >= problem.mask.queries) {
      if (threadIdx.x == 0) summary.cells[cell] = MaskSummary::kSomeSeen;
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
        type == Type::kBool   ? mask_flags<Type::kBool>(params, request, kv_head, queries, keys)
        : type == Type::kF16  ? mask_flags<Type::kF16>(params, request, kv_head, queries, keys)
        : type == Type::kBf16 ? mask_flags<Type::kBf16>(params, request, kv_head, queries, keys)
                              : mask_flags<Type::kF32>(params, request, kv_head, queries, keys);
    if (threadIdx.x == 0) summary.cells[cell] = uint8_t(flags);
  }
}

FK_GROUP(prefill_aids) { return listed_variants<prefill_summarize_mask>(); }

}  // namespace fatattn::kernels
