// What the host tells each attention kernel beyond the problem, and the variants that exist.
#pragma once

#include "core/split.h"

namespace fatattn {

template <class Shape>
struct AttentionParams {
  AttentionProblem problem;
  KeySplit split;
  Shape shape;
};

// ---- Decode ----
// A block takes one KV head and up to `rows` rows; row r is query r / G and head r % G of the group.

struct DecodeVariant {
  int dim;  // head sizes are padded up to this
  int rows;
  int max_threads;  // with all of an SM's registers
};

constexpr DecodeVariant kDecodeMmaVariants[] = {
    {64, 8, 512},   {64, 16, 512},  {64, 32, 256}, {128, 8, 512},
    {128, 16, 384}, {128, 32, 256}, {256, 8, 384}, {256, 16, 256},
};
constexpr DecodeVariant kDecodeSimtVariants[] = {
    {64, 4, 384}, {64, 8, 256}, {128, 4, 384}, {128, 8, 256}, {256, 4, 384}, {256, 8, 256},
};

constexpr int kMaxDecodeStages = 4;
constexpr int kDecodeBlockBytes = 80;
constexpr int kAddressTableBytes = 2 * kTileKeys * sizeof(uint64_t);

// A row of staged queries. Both tiers fit: fp32, or 16-bit chunks with two chunks of padding after
// every eight and an odd pitch, which keeps fragment loads free of bank conflicts.
FATATTN_HD constexpr int mma_query_pitch(int dim) { return (dim / 8 + dim / 32 - 1) * 16; }
FATATTN_HD constexpr int simt_query_pitch(int dim) { return dim * 4; }

struct DecodeRow {
  RowRules<int32_t> rules;
  float scale;  // from a dot product to a score
};

// How rows reach shared memory.
enum class RowCopy : int32_t {
  kPlain16Bit,
  kBlocks,         // the aligned chunks that cover the row
  kPlain8Bit,
  kTrimmedBlocks,  // likewise, but with zeros from the row's last byte on
  kNarrow8Bit,     // eight bytes at a time
  kPlain32Bit,
};

// One operand's part of a stage.
struct DecodeTile {
  RowCopy copy;
  int32_t copy_bytes;  // per row, in whole chunks
  int32_t pitch;      // bytes between rows in shared memory
  int32_t row_bytes;  // in the cache
};

// Shared memory is a region per warp, then the queries, a DecodeRow per row, and the block's work.
// A region holds the warp's stages (K rows, V rows, their addresses), and at the end its partial result.
struct DecodeShape {
  Divisor group, page_size;
  Divisor row_blocks;
  Divisor blocks_per_part;  // KV heads x row blocks; these run side by side and share L2 lines
  DecodeTile k, v;
  int32_t stages, stage_bytes, warp_bytes;
  int32_t queries_offset, rows_offset;
  int32_t prefetch_tiles;  // per warp, into L2, while the kernel before this one finishes
};

// ---- SIMT prefill ----

constexpr int kPrefillRows = 64;
constexpr int kPrefillThreads = 256;
constexpr int kPrefillValueDims[] = {64, 128, 256};  // output channels per block, by variant

struct PrefillShape {
  int64_t row_blocks;              // over the whole batch
  int64_t row_blocks_per_request;  // zero: packed tightly, and found by searching cu_seqlens_q
  int32_t value_blocks;
};

// ---- Combine ----

constexpr int kCombineThreads = 128;

// A warp joins one chunk of one row. Its lanes spread over parts and over quads of channels.
struct CombineShape {
  Divisor blocks_per_owner, chunks, heads;
  int32_t quad_lanes;
  bool owner_is_boundary;  // with more requests than shares, only requests on a boundary are cut
};

// ---- Cache ----

constexpr int kCacheThreads = 128;
enum CacheVariant { kConvertVariant, kMergeVariant };

}  // namespace fatattn
