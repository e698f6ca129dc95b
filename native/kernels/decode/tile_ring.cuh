// Streams one warp's tiles of 16 keys through its own stages of shared memory. Warps never wait for
// one another. Every row is addressed on its own, so any page size costs the same. Lanes 0-15 serve
// K and lanes 16-31 serve V, with the same instructions whatever the two formats are.
//
// Rows of plain formats are stored in swizzled 16-byte chunks. Rows of blocks are only two-byte
// aligned: the aligned chunks that cover them are copied, and the header says where each starts.
// Keys past the end repeat the last one, so that nothing outside the sequence is ever read.
#pragma once

#include <cstddef>

#include "device/copy.cuh"
#include "kernels/decode/tile_feed.cuh"

namespace fatattn::kernels {

// Where a 16-byte chunk of a plain row lies in its tile. Eight rows at one chunk, or one row at
// eight chunks, cover all the banks.
FATATTN_DEVICE int swizzled(int pitch, int row, int chunk) {
  return row * pitch + ((chunk ^ (row & 7)) << 4);
}

// The same row, at a chunk number that differs by setting the bits of `chunks`.
FATATTN_DEVICE char* further(int offset, int chunks) {
  return shared_at((offset ^ (chunks & 7) << 4) + (chunks >> 3 << 7));
}

struct Tile {
  Ticket ticket;
  int k, v;  // offsets into shared memory
  const StageHeader* header;

  // Where a row of blocks starts.
  FATATTN_DEVICE int k_row(int key) const { return header->rows[key]; }
  FATATTN_DEVICE int v_row(int key) const { return header->rows[kTileKeys + key]; }
};

// Finds this lane's row of a tile.
class RowFinder {
 public:
  FATATTN_DEVICE RowFinder(const DecodeParams& params, const DecodeBlock& block)
      : params_(params), last_key_(uniform(block.work.keys.end - 1)) {
    const AttentionProblem& problem = params.problem;
    const SplitRequest& request = block.work.request;
    const Rows& cache = is_k() ? problem.k : problem.v;
    base_ = cache.at(problem.page_table ? 0 : request.index, request.first_key, block.kv_head);
    token_stride_ = cache.token_stride;
    page_stride_ = problem.page_table ? cache.outer_stride : 0;
    table_ = problem.page_table.data + offset_of(uniform(request.index), problem.page_table.row_stride);
  }

  static FATATTN_DEVICE bool is_k() { return lane_id() < kTileKeys; }

  // The low half of an int64 entry is the whole page number, since a pool has under 2^31 pages.
  FATATTN_DEVICE const char* table_entry(int32_t first_key) const {
    const int32_t index = params_.shape.page_size.quotient(key(first_key));
    return table_ + offset_of(index, params_.problem.page_table.stride);
  }

  // Without a page table, `page` may be anything.
  FATATTN_DEVICE const char* address(int32_t first_key, uint32_t page) const {
    return base_ + offset_of(params_.shape.page_size.remainder(key(first_key)), token_stride_) +
           offset_of(smaller(page, uint32_t(params_.problem.pages - 1)), page_stride_);
  }

 private:
  FATATTN_DEVICE int32_t key(int32_t first_key) const {
    return smaller(first_key + lane_id() % kTileKeys, last_key_);
  }

  const DecodeParams& params_;
  int32_t last_key_;
  const char* base_;
  int64_t token_stride_, page_stride_;
  const char* table_;
};

// kRowBytes is the longest row that any format can have.
template <int kRowBytes>
class TileRing {
 public:
  // Reads no global memory.
  FATATTN_DEVICE TileRing(const DecodeParams& params, const DecodeBlock& block, int region)
      : params_(params), feed_(params, block), finder_(params, block), region_(region) {
    const DecodeTile& own = own_tile();
    first_row_ = finder_.is_k() ? 0 : kTileKeys * params.shape.k.pitch;
    pitch_ = own.pitch;
    swizzle_mask_ = own.is_swizzled ? 0x70 : 0;
    bytes_left_ = own.is_awkward ? 0 : own.copy_bytes - 16 * (lane_id() % 8);
    if (!params.shape.pads_keys) return;
    // Channels past the head size are never copied, and must not turn a query's zeros into NaN.
#pragma unroll 1
    for (int offset = 0; offset < kStages * params.shape.stage_bytes; offset += 16 * kWarpSize) {
      const int own_offset = offset + 16 * lane_id();
      if (own_offset < kStages * params.shape.stage_bytes) store_as(shared_at(region + own_offset), uint4{});
    }
    __syncwarp();
  }

  // Pulls the first tiles into L2. Another kernel may still be writing the page table; a stale entry
  // can only waste the prefetch.
  FATATTN_DEVICE void prefetch() const {
    const int tiles = params_.shape.prefetch_tiles;
    constexpr int kLookups = 2;  // in flight together
#pragma unroll 1
    for (int first = 0; first < tiles && feed_.peek(first) < feed_.end_key(); first += kLookups) {
      uint32_t pages[kLookups] = {};
#pragma unroll
      for (int i = 0; i < kLookups; ++i) {
        if (!params_.problem.page_table) continue;
        pages[i] = UncachedLoad::from<uint32_t>(finder_.table_entry(feed_.peek(first + i)));
      }
#pragma unroll
      for (int i = 0; i < kLookups; ++i) {
        if (first + i >= tiles || feed_.peek(first + i) >= feed_.end_key()) continue;
        prefetch_to_l2(finder_.address(feed_.peek(first + i), pages[i]), own_tile().row_bytes);
      }
    }
  }

  // Page numbers travel with the tile one round earlier. A plain load would queue behind the copies
  // before it, and stall the warp for a whole trip to memory.
  FATATTN_DEVICE void fill() {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) look_ahead();
    commit_copies();
    if (params_.problem.page_table) wait_for_copies<0>();
#pragma unroll 1
    for (int i = 0; i < kStages && tickets_[kStages]; ++i) request();
    while (!tickets_[0] && tickets_[kStages - 1]) skip();
  }

  // False when the warp has no more tiles.
  FATATTN_DEVICE bool wait(Tile& tile) const {
    if (!tickets_[0]) return false;
    tile = {tickets_[0], stage(), stage() + kTileKeys * params_.shape.k.pitch, &header()};
    wait_for_copies<kStages - 1>();
    __syncwarp();
    return true;
  }

  // Hands the tile's stage back, to be filled with a later tile.
  FATATTN_DEVICE void release() {
    __syncwarp();
    if (tickets_[kStages]) return request();
    skip();
  }

 private:
  static constexpr int kStages = decode_stages(kArch);

  FATATTN_DEVICE const DecodeTile& own_tile() const {
    return finder_.is_k() ? params_.shape.k : params_.shape.v;
  }
  FATATTN_DEVICE int stage() const { return region_ + stage_offset_; }
  FATATTN_DEVICE StageHeader& header() const {
    return *reinterpret_cast<StageHeader*>(
        shared_at(stage() + params_.shape.stage_bytes - sizeof(StageHeader)));
  }

  FATATTN_DEVICE void move_on(Ticket newest) {
#pragma unroll
    for (int i = 0; i + 1 < 2 * kStages; ++i) tickets_[i] = tickets_[i + 1];
    tickets_[2 * kStages - 1] = newest;
    if (kStages == 2) stage_offset_ ^= params_.shape.stage_bytes;
  }

  FATATTN_DEVICE void skip() {
    commit_copies();
    move_on(Ticket{});
  }

  // Takes a new ticket, and starts copying its page numbers into the present stage.
  FATATTN_DEVICE void look_ahead() {
    const Ticket ticket = feed_.pop();
    copy_if<uint32_t>(ticket && params_.problem.page_table,
                      reinterpret_cast<char*>(&header().next_pages[lane_id()]),
                      finder_.table_entry(ticket.first_key()));
    move_on(ticket);
  }

  FATATTN_DEVICE void request() {
    StageHeader& own = header();
    const uint64_t address = reinterpret_cast<uint64_t>(
        finder_.address(tickets_[kStages].first_key(), own.next_pages[lane_id()]));
    own.sources[lane_id()] = address & ~uint64_t{15};
    own.rows[lane_id()] = stage() + first_row_ + lane_id() % kTileKeys * pitch_ + (address & 15);
    __syncwarp();
    copy_rows(own);
    if (params_.shape.k.is_awkward || params_.shape.v.is_awkward) copy_awkward_row(address);
    look_ahead();
    commit_copies();
  }

  // Eight lanes copy eight rows, one row at a time.
  FATATTN_DEVICE void copy_rows(const StageHeader& own) const {
    const int first = stage() + first_row_ + (lane_id() & 8) * pitch_ + lane_id() % 8 * 16;
#pragma unroll
    for (int pair = 0; pair < 8; pair += 2) {
      const auto two = *reinterpret_cast<const ulonglong2*>(own.sources + (lane_id() & 24) + pair);
#pragma unroll
      for (int row = pair; row < pair + 2; ++row) {
        const char* source =
            reinterpret_cast<const char*>(row == pair ? two.x : two.y) + lane_id() % 8 * 16;
        char* target = shared_at((first ^ (row << 4 & swizzle_mask_)) + row * pitch_);
#pragma unroll
        for (int offset = 0; offset < kRowBytes; offset += 128) {
          copy_if<uint4>(offset < bytes_left_, target + offset, source + offset);
        }
      }
    }
  }

  // Each lane copies its own row: fp8 eight bytes at a time, and blocks up to their last byte.
  FATATTN_DEVICE void copy_awkward_row(uint64_t address) const {
    const DecodeTile& own = own_tile();
    const int row = lane_id() % kTileKeys, lead = int(address & 15);
    const char* source = reinterpret_cast<const char*>(address);
    const int bytes = larger(params_.shape.k.copy_bytes, params_.shape.v.copy_bytes);
#pragma unroll 1
    for (int offset = 0; offset < bytes; offset += 16) {
      if (!own.is_awkward || offset >= own.copy_bytes) continue;
      if (own.is_swizzled) {
        char* target = shared_at(stage() + first_row_ + swizzled(pitch_, row, offset / 16));
        copy_if<uint2>(true, target, source + offset);
        copy_if<uint2>(offset + 8 < own.row_bytes, target + 8, source + offset + 8);
      } else {
        copy16_head(shared_at(stage() + first_row_ + row * pitch_ + offset), source - lead + offset,
                    clamped(lead + own.row_bytes - offset, 0, 16));
      }
    }
  }

  const DecodeParams& params_;
  TileFeed feed_;
  RowFinder finder_;
  int region_, stage_offset_ = 0;
  int first_row_, pitch_, swizzle_mask_, bytes_left_;  // of this lane's operand
  // The tiles in the stages, oldest first, then those whose page numbers are on their way.
  Ticket tickets_[2 * kStages];
};

}  // namespace fatattn::kernels
