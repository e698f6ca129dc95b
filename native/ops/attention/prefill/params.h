// What the host tells the tensor-core prefill kernels, and how their work is numbered.
//
// An item is one block of rows of one KV head (row r is query r / G, head r % G of the group), and
// a run of tiles of keys. Tiles start at multiples of their size, and so never straddle a page
// that holds whole ones.
#pragma once

#include "ops/attention/common/gangs.h"
#include "ops/attention/common/params.h"

namespace fatattn {

// In shared memory, rows are held as slabs of this many 16-bit channels.
constexpr int kSlabChannels = 64, kSlabRowBytes = 128;

FK_HD constexpr int slabs_for(int channels) { return ceil_div(channels, kSlabChannels); }

struct PrefillVariant {
  int dim, value_dim;  // head sizes are padded up to these; wider values take several items
  int keys;            // in a tile
  int unit_rows;       // of each warp (mma) or warpgroup (wgmma)
  int stages = 1;      // of K and of V
  int warpgroups = 0;
  int query_stages = 1;
  int blocks = 1;  // of a cluster, each with that many channels; they add up their scores
};

// Of two variants for the same head sizes, the second has fewer rows and serves small calls.

// A kernel is 2 * variant + is_bf16. From kWideDim, only the slabs in use take memory and time.
constexpr int kWideDim = 576;
constexpr PrefillVariant kPrefillMmaVariants[] = {
    {64, 64, 128, 32},
    {64, 64, 128, 16},
    {128, 128, 64, 32},
    {128, 128, 64, 16},
    {192, 128, 64, 32},
    {256, 256, 64, 16},
    {320, 320, 32, 16},
    {kWideDim, 256, 32, 16},
    {kWideDim, 256, 16, 16},
    // Turing's own, in fp16 alone.
    {64, 64, 64, 32},
    {128, 128, 32, 32},
    {192, 128, 16, 32},
    {256, 256, 16, 16},
};
constexpr int kFirstTuringVariant = 9;
constexpr int kFewestPrefillWarps = 4, kMostPrefillWarps = 8;
constexpr int kPrefillMmaHeaderBytes = 384;

// Turing's own variants take plain tiles in runs; see run_rows.cuh. A lane finds each tile.
constexpr int kMostRunTiles = kWarpSize;
FK_HD constexpr int run_scratch_bytes(int rows) { return 16 * kMostRunTiles + 8 * rows; }

constexpr int mma_shared_bytes(int index, int head_size, int warps) {
  const PrefillVariant variant = kPrefillMmaVariants[index];
  const int dim = variant.dim == kWideDim ? round_up(head_size, kSlabChannels) : variant.dim;
  return kPrefillMmaHeaderBytes + 2 * variant.keys * (dim + variant.value_dim) +
         warps * variant.unit_rows * (2 * dim + 8) +
         (index >= kFirstTuringVariant ? warps * run_scratch_bytes(variant.unit_rows) : 0);
}

// Turing's loads pass through registers, so a warp with 32 rows needs shorter tiles there.
constexpr bool is_built_for(int index, bool is_turing) {
  const PrefillVariant& variant = kPrefillMmaVariants[index];
  if (index >= kFirstTuringVariant) return is_turing;
  return !is_turing ||
         (variant.unit_rows == 16 &&
          mma_shared_bytes(index, kSlabChannels, kFewestPrefillWarps) <= kTuringSharedBytes);
}

constexpr PrefillVariant kPrefillWgmmaVariants[] = {
    {64, 64, 128, 64, 4, 3, 2},     {96, 96, 128, 64, 2, 2, 2},     {64, 64, 128, 64, 4, 2, 2},
    {128, 128, 128, 64, 2, 2, 2},   {192, 128, 128, 64, 2, 2, 1},   {256, 256, 80, 64, 2, 2, 1},
    {256, 256, 64, 64, 2, 2, 1, 2}, {320, 256, 48, 64, 2, 2, 1, 2}, {320, 320, 48, 64, 2, 2, 1},
};
constexpr int kPrefillWgmmaKernels = 2 * std::extent_v<decltype(kPrefillWgmmaVariants)>;
// Those that gather rows without TMA are numbered alike, and have only these variants. Three
// warpgroups leave their producer too few registers.
constexpr int kFirstGatheringVariant = 2, kLastGatheringVariant = 7;
// With TMA, these first kernels have specialized twins after the last, for plans with no gangs,
// no splits and no softcap. A small call would otherwise wait 3 microseconds for the longer code.
// Those in bf16 also convert no queries and park no sums, which spares each item two jumps.
constexpr int kTwinnedKernels = 12;
constexpr int kPrefillWgmmaHeaderBytes = 3072;

// Without the header.
FK_HD constexpr int wgmma_shared_bytes(PrefillVariant variant) {
  const int rows = variant.warpgroups * variant.unit_rows, slabs = slabs_for(variant.dim);
  return kSlabRowBytes * (variant.query_stages * rows * slabs +
                          variant.stages * variant.keys * (slabs + slabs_for(variant.value_dim))) +
         (variant.blocks > 1 ? 4 * rows * variant.keys : 0);
}

constexpr int kAidThreads = 128, kAidWarps = kAidThreads / kWarpSize, kResidentAidBlocks = 6;

// What the mask does to each cell: a block of rows by 2^tile_bits tiles. An axis along which the
// mask is broadcast has one entry, and one entry stands for all that lies past the mask's size.
struct MaskSummary {
  enum Flags : uint8_t { kSomeSeen = 1, kSomeAltered = 2 };

  uint8_t* cells;
  int32_t requests, heads, row_blocks;
  int32_t columns;  // zero if there is no summary
  int32_t tile_bits;

  FK_HD int32_t size() const { return requests * heads * row_blocks * columns; }

  FK_HD int32_t first_cell(int32_t request, int kv_head, int32_t row_block) const {
    const int32_t stream = fk::min(request, requests - 1) * heads + fk::min(kv_head, heads - 1);
    return (stream * row_blocks + fk::min(row_block, row_blocks - 1)) * columns;
  }

  FK_HD int32_t column(int32_t tile) const { return fk::min(tile >> tile_bits, columns - 1); }
};

// K or V as the cache holds it. A cell is one row of one slab.
struct CacheCells {
  int32_t bytes, row_bytes;
  int32_t headroom_bits;  // its values are converted to 2^-this of their size
};

struct PrefillConfig : GangPlan {
  CacheCells k, v;
  Divisor page_size;
  Divisor value_blocks;
  int32_t value_block_channels;
  int32_t items;
  int32_t row_blocks_per_request;  // zero: packed tightly, and found by searching cu_seqlens_q
  int32_t section_streams;         // KV heads that run side by side, and fit L2 together
  int32_t record_queries;          // that each request has in a slot; zero: packed as q is
  int32_t gang_slot_floats;
  int32_t box_keys;     // in one TMA copy
  bool copies_queries;  // they need no conversion
  bool pads_keys;
  bool has_mask_chunks;      // its rows are whole, aligned 16-byte chunks
  bool hands_over_rows;      // results go through shared memory, and other warps write them
  bool keys_end_with_array;  // so that TMA gives zeros past them
  MaskSummary summary;
  uint64_t* counter;           // deals items to persistent blocks; null if they take fixed turns
  const int32_t* has_spilled;  // if not null, the kernel runs only when this is set

  // Of the mask's summary. With chunks, a warp takes each.
  FK_HD int cells_per_block() const { return has_mask_chunks ? kAidWarps : 1; }
};

using PrefillParams = AttentionParams<PrefillConfig>;

struct WgmmaParams {
  TensorMap k, v;
  PrefillParams common;
};

// Where a round's keys and values go, head by head; see slabs.h.
struct SlabTarget {
  char *k, *v;
  int32_t* has_spilled;
  int32_t* offsets;  // of each request's keys; null if all requests are alike
  int32_t tokens;    // that a head has room for
  bool trims;        // a request starts with the first key that it sees
  bool is_first;     // of the rounds
  bool is_direct;    // rows of blocks are whole, aligned words
};

// The problem is the one whose cache is read. The first blocks summarize the mask, and any others
// fill the slab.
struct AidParams {
  PrefillParams common;
  SlabTarget slab;
  int32_t summary_blocks;
};

// A warp converts this much at a time.
constexpr int kSlabTaskKeys = 32, kSlabTaskChannels = 128;
constexpr int kSlabTaskBytes = 2 * kSlabTaskKeys * kSlabTaskChannels;

// The counter is valid only under a tag, which leaves it this many bits.
constexpr int kCounterBits = 20;

struct alignas(8) PrefillWork {
  SplitRequest request;
  KeyRange<int32_t> keys;  // that any query of the request sees; no others may be used
  int32_t kv_head, value_block, first_channel;
  int32_t first_row, rows;
  int32_t first_tile, end_tile;
  Slots slots;
  int32_t part;
  int32_t first_record, first_cell;
  uint32_t number;  // among those that its block takes

  // Rows past the end repeat the last one, and are never written.
  FK_HD QueryHead row(const PrefillConfig& config, int index) const {
    const int32_t packed = first_row + fk::min(index, rows - 1);
    return {config.group.quotient(packed),
            kv_head * config.group.value() + config.group.remainder(packed)};
  }

  FK_HD bool is_whole() const { return slots.count == 1; }

  // The pieces of gangs have slots of their own size, and all run at once.
  FK_HD KeySplit split(const PrefillParams& params) const {
    KeySplit own = params.split;
    if (slots.step == 2) own.slot_floats = params.config.gang_slot_floats, own.is_one_wave = true;
    return own;
  }

  // In slot zero.
  FK_HD float* record(const PrefillParams& params, int index) const {
    return params.split.record(params.problem, 0, first_record + fk::min(index, rows - 1));
  }
  FK_HD float* record_of(const PrefillParams& params, int of_part, int index) const {
    return split(params).in_slot(record(params, index), slots[of_part]);
  }
  FK_HD float* own_record(const PrefillParams& params, int index) const {
    return record_of(params, part, index);
  }

  // False if the item has no rows. Items are numbered by rows, part and channels.
  template <bool kMaySplit = true>
  static FK_HD bool find(const PrefillParams& params, int32_t item, Piece& piece) {
    const auto& [problem, split, config] = params;
    item = config.value_blocks.quotient(item);
    piece.part = split.parts.remainder(item);
    piece.row_block = find_rows(params, split.parts.quotient(item), piece);
    if (piece.row_block < 0 || !split.serves(piece.request) ||
        piece.row_block * config.block_rows.value() >= piece.request.queries * problem.group)
      return false;
    piece.slots = {0, 1, 1};
    piece.first_tile = 0;
    piece.end_tile = INT32_MAX;
    // Records that are packed as q is have room for any request.
    if (kMaySplit && FK_RARELY(split.parts.value() > 1) &&
        !(config.record_queries && split.is_overlong(piece.request))) {
      const Tiles whole(problem, piece.request);
      piece.slots.count = split.split_count(whole);
      const int32_t first = config.tile_keys.quotient(whole.keys.begin);
      const int32_t size = ceil_div(
          uint32_t(config.tile_keys.ceil_quotient(whole.keys.end) - first), piece.slots.count);
      piece.first_tile = first + piece.part * size;
      piece.end_tile = piece.first_tile + size;
    }
    return piece.part < piece.slots.count;
  }

  FK_HD void adopt(const PrefillParams& params, const Piece& piece, int own_value_block) {
    const auto& [problem, split, config] = params;
    request = piece.request;
    keys = Tiles(problem, piece.request).keys;
    kv_head = piece.kv_head;
    value_block = own_value_block;
    first_channel = own_value_block * config.value_block_channels;
    const int32_t first = piece.row_block * config.block_rows.value();
    const int32_t end =
        fk::min(piece.request.queries * problem.group, first + config.block_rows.value());
    first_row = first;
    rows = end - first;
    const auto own = problem.visible(piece.request, config.group.quotient(first),
                                     config.group.quotient(fk::max(end - 1, 0)));
    first_tile = fk::max(config.tile_keys.quotient(own.begin), piece.first_tile);
    end_tile =
        fk::min(own.begin < own.end ? config.tile_keys.ceil_quotient(own.end) : 0, piece.end_tile);
    slots = piece.slots;
    part = piece.part;
    const int32_t first_query = config.record_queries ? piece.request.index * config.record_queries
                                                      : piece.request.first_query;
    const uint32_t in_batch = uint32_t(first_query) * problem.heads +
                              uint32_t(piece.kv_head) * piece.request.queries * problem.group +
                              first;
    first_record = piece.slots.step == 2 ? 0 : in_batch;
    first_cell = config.summary.first_cell(piece.request.index, piece.kv_head, piece.row_block);
  }

 private:
  // Each packed request starts one spare block after where its rows would put it.
  static FK_HD int32_t first_block(const PrefillParams& params, int32_t of) {
    const AttentionProblem& problem = params.problem;
    const int32_t query =
        problem.cu_seqlens_q.bounded<PlainLoad>(of, int32_t(problem.packed_queries));
    return params.config.block_rows.quotient(query * problem.group) + of;
  }

  // A stream is one KV head of one request. Within a section of streams, the last rows come first,
  // since they see the most keys. Gives the row block, which is negative if there is none.
  static FK_HD int32_t find_rows(const PrefillParams& params, uint32_t index, Piece& piece) {
    const auto& [problem, split, config] = params;
    int32_t blocks = config.row_blocks_per_request, streams = problem.kv_heads, low = 0;
    if (blocks) {
      streams *= int32_t(problem.batch);
    } else {
      for (int32_t high = int32_t(problem.batch); high - low > 1;) {
        const int32_t middle = (low + high) / 2;
        (uint32_t(first_block(params, middle) * streams) <= index ? low : high) = middle;
      }
      index -= first_block(params, low) * streams;
      blocks = first_block(params, low + 1) - first_block(params, low);
    }
    if (blocks <= 0 || index >= uint32_t(blocks * streams)) return -1;
    const uint32_t most = fk::min(config.section_streams, streams);
    const uint32_t first_stream = index / (blocks * most) * most;
    const uint32_t width = fk::min(most, streams - first_stream);
    index -= first_stream * blocks;
    const uint32_t stream = first_stream + index % width;
    piece.kv_head = config.kv_heads.remainder(stream);
    piece.request = problem.request(low + config.kv_heads.quotient(stream));
    return blocks - 1 - int32_t(index / width);
  }
};

}  // namespace fatattn
