// What the host tells the decode kernels, and the variants that exist.
//
// A block takes one KV head and up to `rows` rows; row r is query r / G and head r % G of the
// group.
#pragma once

#include "ops/attention/common/params.h"

namespace fatattn {

struct DecodeVariant {
  int dim;  // head sizes are padded up to this
  int rows;
  int max_threads;                 // with all of an SM's registers
  Type specialized = Type::kNone;  // or its one type of cache; see for_each_specialized_field
  bool is_turings = false;         // a specialized variant is built for Turing, or for later cards
};

constexpr DecodeVariant kDecodeMmaVariants[] = {
    {64, 8, 512},
    {64, 16, 512},
    {64, 32, 256},
    {128, 8, 512},
    {128, 16, 384},
    {128, 32, 256},
    {256, 8, 384},
    {256, 16, 256},
    {64, 8, 512, Type::kF16},
    {64, 8, 512, Type::kBf16},
    {128, 8, 512, Type::kF16},
    {128, 8, 512, Type::kBf16},
    {64, 8, 512, Type::kF16, true},
    {64, 16, 512, Type::kF16, true},
    {128, 8, 384, Type::kF16, true},
    {128, 16, 256, Type::kF16, true},
    {256, 8, 256, Type::kF16, true},
    {64, 8, 512, Type::kE4m3, true},
    {64, 16, 384, Type::kE4m3, true},
    {128, 8, 512, Type::kE4m3, true},
    {128, 16, 384, Type::kE4m3, true},
    {256, 8, 256, Type::kE4m3, true},
};
constexpr DecodeVariant kDecodeSimtVariants[] = {
    {64, 4, 384}, {64, 8, 256}, {128, 4, 384}, {128, 8, 256}, {256, 4, 384}, {256, 8, 256},
};

// One tile is in flight while another is used. Before sm_80 copies are not asynchronous.
FK_HD constexpr int decode_stages(int sm) { return sm >= 80 ? 2 : 1; }

// What follows the K and V rows of a stage. Entries 0-15 are for K and 16-31 for V.
struct StageHeader {
  uint64_t sources[2 * kTileKeys];     // the first chunk of each row, in the cache
  int32_t rows[2 * kTileKeys];         // each row's first byte, in shared memory
  uint32_t next_pages[2 * kTileKeys];  // for the tile that will take this stage next
};

// A softmax reference moves only when a score passes it by this much, so that the outputs are
// rarely rescaled. Weights therefore reach e^3.
constexpr float kReferenceSlack = 3.0f;

// A row of staged queries. The padding keeps fragment loads free of bank conflicts.
FK_HD constexpr int mma_query_pitch(int dim) { return dim * 2 + 64; }
FK_HD constexpr int simt_query_pitch(int dim) { return dim * 4; }

struct alignas(16) DecodeRow {
  RowRules<int32_t> rules;
  RowTarget target;
  float* record;
  float scale;  // from a dot product to a score
  float v_scale;
};

constexpr int kDecodeBlockBytes = 288;

// What a thread carries from one run of keys to the next: four sums, and their SoftmaxState.
constexpr int kCarryBytes = 24;

// One operand's part of a stage.
struct DecodeTile {
  int32_t row_bytes;   // in the cache
  int32_t copy_bytes;  // the whole chunks that cover any row
  int32_t pitch;       // in shared memory
  bool is_swizzled;    // plain formats are; blocks are not
  bool is_awkward;     // copying whole chunks would read bytes that must not be read
};

// Shared memory is a region per warp, the queries, what is carried between runs, a DecodeRow per
// row, the block's work, and the cached requests. A region holds the warp's stages, and at the end
// its partial result.
struct DecodeConfig {
  Divisor group, page_size;
  Divisor row_blocks;
  Divisor blocks_per_part;  // KV heads x row blocks; these run side by side and share L2 lines
  DecodeTile k, v;
  int32_t stage_bytes, warp_bytes;
  int32_t queries_offset, carry_offset, rows_offset;
  int32_t run_keys;         // a longer segment is summed in runs; see longest_sum
  int32_t query_terms;      // two when the second holds what rounding took from the first
  int32_t prefetch_tiles;   // per warp, into L2, while the kernel before this one finishes
  int32_t stagger_cycles;   // by which a range starts later than the one before; often zero
  int32_t staggered_tiles;  // in a range, from which that pays
  bool caches_requests;     // lengths vary, and shared memory has room for them
  bool has_head_arrays;     // sinks, slopes or V scales
  bool pads_keys;
};

inline bool has_head_arrays(const AttentionProblem& problem) {
  return problem.sinks.is_array() || problem.slopes.is_array() || problem.v_scale.is_array();
}

using DecodeParams = AttentionParams<DecodeConfig>;

// Between a model's layers a kernel's code leaves the caches, and a small call then waits for it.
// So the commonest calls have specialized variants, with a third of the code. The host checks each
// fact here, and the kernel takes it for granted.
template <class Problem, class Config, class Action>
FK_HD void for_each_specialized_field(Problem& problem, Config& config, Type type, int dim,
                                      Action is) {
  const Type q_type = is_fp8(type) ? Type::kF16 : type;
  is(problem.q.layout.format, q_type);
  is(problem.k.layout.format, type);
  is(problem.v.layout.format, type);
  is(problem.out.layout.format, q_type);
  is(problem.q.layout.channels, dim);
  is(problem.v.layout.channels, dim);
  is(problem.q.layout.alignment, 16);
  is(problem.out.layout.alignment, 16);
  is(problem.mask.type, Type::kNone);
  is(problem.sinks.type, Type::kNone);
  is(problem.slopes.type, Type::kNone);
  is(problem.k_scale.type, Type::kNone);
  is(problem.v_scale.type, Type::kNone);
  is(problem.softcap, 0.0f);
  is(problem.cu_seqlens_k.is_given, false);
  is(config.pads_keys, false);
  is(config.has_head_arrays, false);
  is(config.k.is_awkward, false);
  is(config.v.is_awkward, false);
  is(config.query_terms, 1);
}

}  // namespace fatattn
