// Streams one warp's tiles of 16 keys through its own stages of shared memory. Warps never wait for
// one another. Every row is addressed on its own, so any page size costs the same.
//
// Rows of plain formats are stored in swizzled 16-byte chunks. Rows of blocks are only two-byte
// aligned: the aligned chunks that cover them are copied, and readers add the row's offset.
// Channels past the head size are zeros. Keys past the end repeat the last one, so that nothing
// outside the sequence is ever read.
#pragma once

#include "device/copy.cuh"
#include "kernels/decode/tile_feed.cuh"

namespace fatattn::kernels {

// Where a 16-byte chunk of a plain row lies in its tile. Eight rows at one chunk, or one row at
// eight chunks, cover all the banks.
FATATTN_DEVICE int swizzled(int pitch, int row, int chunk) {
  return row * pitch + ((chunk ^ (pitch >= 128 ? row & 7 : row >> 1 & 3)) << 4);
}

// The same row, at a chunk number that differs by setting the bits of `chunks`.
FATATTN_DEVICE char* further(int offset, int chunks) {
  return shared_at((offset ^ (chunks & 7) << 4) + (chunks >> 3 << 7));
}

// K or V of one tile, as offsets into shared memory.
struct TileRows {
  int data;
  int addresses;  // where each row came from
  int pitch;

  FATATTN_DEVICE char* address_entry(int row) const { return shared_at(addresses + 8 * row); }

  // The bytes before a row of blocks in its first chunk.
  FATATTN_DEVICE int lead(int row) const { return load_as<uint8_t>(address_entry(row)) & 15; }
};

struct Tile {
  Ticket ticket;
  TileRows k, v;
};

// Lanes 0-15 find the K rows of a tile, and lanes 16-31 its V rows.
template <class Load = PlainLoad>
class RowFinder {
 public:
  FATATTN_DEVICE RowFinder(const DecodeParams& params, const DecodeBlock& block)
      : params_(params), last_key_(uniform(block.work.keys.end - 1)) {
    const AttentionProblem& problem = params.problem;
    const SplitRequest& request = block.work.request;
    const int32_t outer = problem.page_table ? 0 : request.index;
    base_ = is_k() ? problem.k.at(outer, request.first_key, block.kv_head)
                   : problem.v.at(outer, request.first_key, block.kv_head);
    table_ = problem.page_table.data + offset_of(request.index, problem.page_table.row_stride);
  }

  static FATATTN_DEVICE bool is_k() { return lane_id() < kTileKeys; }

  FATATTN_DEVICE const char* table_entry(int32_t first_key) const {
    return table_ +
           offset_of(params_.shape.page_size.quotient(key(first_key)), params_.problem.page_table.stride);
  }

  // The low half of an int64 entry is the whole page number, since a pool has under 2^31 pages.
  FATATTN_DEVICE uint32_t page(int32_t first_key) const {
    return params_.problem.page_table ? Load::template from<uint32_t>(table_entry(first_key)) : 0;
  }

  FATATTN_DEVICE const char* address(int32_t first_key, uint32_t page) const {
    const AttentionProblem& problem = params_.problem;
    const uint32_t token = params_.shape.page_size.remainder(key(first_key));
    return base_ + token * (is_k() ? problem.k.token_stride : problem.v.token_stride) +
           smaller(page, uint32_t(problem.pages - 1)) *
               (is_k() ? problem.k.outer_stride : problem.v.outer_stride);
  }

 private:
  FATATTN_DEVICE int32_t key(int32_t first_key) const {
    return smaller(first_key + lane_id() % kTileKeys, last_key_);
  }

  const DecodeParams& params_;
  int32_t last_key_;
  const char* base_;
  const char* table_;
};

template <int kDim, bool kTakesF32>
class TileRing {
 public:
  FATATTN_DEVICE TileRing(const DecodeParams& params, const DecodeBlock& block, int stages)
      : params_(params), feed_(params, block), finder_(params, block), stages_(stages) {
    const int depth = params.shape.stages;
    // One miss for all the page numbers that filling the ring needs, not one after another.
    if (params.problem.page_table && !params.problem.mask) {
#pragma unroll
      for (int ahead = 1; ahead < kMaxDecodeStages; ++ahead) {
        if (feed_.peek(ahead) < feed_.end_key()) {
          prefetch_to_l1(finder_.table_entry(feed_.peek(ahead)));
        }
      }
    }
#pragma unroll 1
    for (int stage = -1; stage < depth; ++stage) request(stage);
  }

  // False when the warp has no more tiles.
  FATATTN_DEVICE bool wait(Tile& tile) {
    tile = at(stage_);
    tile.ticket = {__shfl_sync(kAllLanes, held_.bits, stage_)};
    if (!tile.ticket) return false;
    wait_for_copies(params_.shape.stages - 1);
    __syncwarp();
    return true;
  }

  // Hands the tile's stage back, to be filled with a later tile.
  FATATTN_DEVICE void release() {
    __syncwarp();
    request(stage_);
    stage_ = stage_ + 1 == params_.shape.stages ? 0 : stage_ + 1;
  }

 private:
  FATATTN_DEVICE Tile at(int stage) const {
    const DecodeShape& shape = params_.shape;
    const int k = stages_ + stage * shape.stage_bytes;
    const int v = k + kTileKeys * shape.k.pitch;
    const int addresses = v + kTileKeys * shape.v.pitch;
    return {{}, {k, addresses, shape.k.pitch}, {v, addresses + 8 * kTileKeys, shape.v.pitch}};
  }

  // Starts copying the upcoming tile, and looks up the pages of the one after it.
  FATATTN_DEVICE void request(int stage) {
    if (lane_id() == stage) held_ = upcoming_;
    if (upcoming_) {
      const Tile tile = at(stage);
      store_as(tile.k.address_entry(lane_id()),
               finder_.address(upcoming_.first_key(), upcoming_page_));
      __syncwarp();
      copy(tile.k, params_.shape.k);
      copy(tile.v, params_.shape.v);
    }
    commit_copies();
    upcoming_ = feed_.pop();
    if (upcoming_) upcoming_page_ = finder_.page(upcoming_.first_key());
  }

  static FATATTN_DEVICE void copy(const TileRows& rows, const DecodeTile& how) {
    if (how.copy == RowCopy::kPlain16Bit) return copy_plain<2 * kDim>(rows, how.row_bytes);
    if (how.copy == RowCopy::kBlocks) return copy_blocks(rows, how);
    if (how.copy == RowCopy::kPlain8Bit) return copy_plain<kDim>(rows, how.row_bytes);
    if (kTakesF32 && how.copy == RowCopy::kPlain32Bit) {
      return copy_plain<4 * kDim>(rows, how.row_bytes);
    }
    copy_awkward(rows, how);
  }

  // kLanes lanes share kLanes / 2 neighbouring rows.
  template <int kLanes>
  struct RowShare {
    static constexpr int kRows = kLanes / 2;
    int first_row = lane_id() / kLanes * kRows;
    int first_chunk = lane_id() % kLanes;
    uint64_t address[kRows];

    FATATTN_DEVICE explicit RowShare(const TileRows& rows) {
#pragma unroll
      for (int i = 0; i < kRows; i += 2) {
        const auto two = load_as<ulonglong2>(rows.address_entry(first_row + i));
        address[i] = two.x;
        address[i + 1] = two.y;
      }
    }
  };

  template <int kPitch>
  static FATATTN_DEVICE void copy_plain(const TileRows& rows, int bytes) {
    constexpr int kLanes = smaller(kPitch / 16, 8);
    const RowShare<kLanes> share(rows);
    const int first = rows.data + swizzled(kPitch, share.first_row, share.first_chunk);
#pragma unroll
    for (int i = 0; i < share.kRows; ++i) {
      char* target = further(first, kPitch >= 128 ? i : 0) + i * kPitch;  // row i's swizzle
      const char* source = reinterpret_cast<const char*>(share.address[i]) + 16 * share.first_chunk;
#pragma unroll
      for (int offset = 0; offset < kPitch; offset += 16 * kLanes) {
        copy16(target + offset, source + offset, 16 * share.first_chunk + offset < bytes);
      }
    }
  }

  static FATATTN_DEVICE void copy_blocks(const TileRows& rows, const DecodeTile& how) {
    constexpr int kLanes = kDim == 64 ? 4 : 8;
    const RowShare<kLanes> share(rows);
#pragma unroll 1
    for (int first = 0; first < how.copy_bytes; first += 16 * kLanes) {
      const int offset = first + 16 * share.first_chunk;
      // A row that ends a chunk early copies its last chunk twice.
      const uint32_t inside = smaller(offset, how.row_bytes - 1);
#pragma unroll
      for (int i = 0; i < share.kRows; ++i) {
        if (offset >= how.copy_bytes) continue;
        copy16(shared_at(rows.data + (share.first_row + i) * rows.pitch + offset),
               reinterpret_cast<const char*>((share.address[i] + inside) & ~uint64_t{15}), true);
      }
    }
  }

  // Two lanes to a row.
  static FATATTN_DEVICE void copy_awkward(const TileRows& rows, const DecodeTile& how) {
    const int row = lane_id() / 2;
    const char* source = load_as<const char*>(rows.address_entry(row));
    if (how.copy == RowCopy::kNarrow8Bit) {
#pragma unroll 1
      for (int offset = 0; offset < kDim; offset += 16) {
        const int own = offset + lane_id() % 2 * 8;
        copy8(shared_at(rows.data + swizzled(kDim, row, offset / 16) + own % 16), source + own,
              own < how.row_bytes);
      }
      return;
    }
    const int lead = rows.lead(row);
#pragma unroll 1
    for (int first = 0; first < how.copy_bytes; first += 32) {
      const int offset = first + lane_id() % 2 * 16;
      if (offset >= how.copy_bytes) continue;
      copy16_head(shared_at(rows.data + row * rows.pitch + offset), source - lead + offset,
                  clamped(lead + how.row_bytes - offset, 0, 16));
    }
  }

  const DecodeParams& params_;
  TileFeed feed_;
  RowFinder<> finder_;
  int stages_;
  int stage_ = 0;
  Ticket held_ = Ticket::none();  // lane s holds the ticket of stage s
  Ticket upcoming_ = Ticket::none();
  uint32_t upcoming_page_ = 0;
};

}  // namespace fatattn::kernels
