// Streams one warp's tiles of 16 keys through its own stages of shared memory. Warps never wait for
// one another. Every row is addressed on its own, so any page size costs the same. Lanes 0-15 serve
// K and lanes 16-31 serve V, with the same instructions whatever the two formats are.
//
// Rows of plain formats are stored in swizzled 16-byte chunks. Rows of blocks are only two-byte
// aligned: the aligned chunks that cover them are copied, and the header says where each starts.
// Keys past the end repeat the last one, so that nothing outside the sequence is ever read.
#pragma once

#include <cstddef>

#include "fatkernels/ptx/copy.cuh"
#include "ops/attention/decode/tile_iterator.cuh"

namespace fatattn::kernels {

struct Tile {
  static constexpr bool kHasAlignedWords = false;  // rows of blocks start at any even byte

  TileRef ref;
  int k, v;  // offsets into shared memory
  const StageHeader* header;

  // Where a row of blocks starts.
  FK_DEVICE int k_row(int key, Type = {}) const { return header->rows[key]; }
  FK_DEVICE int v_row(int key, Type = {}) const { return header->rows[kTileKeys + key]; }
};

// kRowBytes is the longest row that any format can have.
template <int kRowBytes>
class TilePipeline {
 public:
  static constexpr int kStages = decode_stages(kArch), kTilesAhead = kStages;

  // Reads no global memory.
  FK_DEVICE TilePipeline(const DecodeParams& params, const DecodeBlock& block, int region)
      : params_(params),
        iterator_(params, block),
        finder_(block.finders[lane_id() / kTileKeys]),
        placing_(block.placings[lane_id() / kTileKeys]),
        region_(region) {
    if (!FK_RARELY(params.config.pads_keys)) return;
    // Channels past the head size are never copied, and must not turn a query's zeros into NaN.
#pragma unroll 1
    for (int offset = 0; offset < params.config.warp_bytes; offset += 16 * kWarpSize) {
      const int own_offset = offset + 16 * lane_id();
      if (own_offset < params.config.warp_bytes) store_as(shared_at(region + own_offset), uint4{});
    }
    __syncwarp();
  }

  struct Pages {
    uint32_t of_stage[kStages] = {};
  };

  // In place of look_up_pages, while another kernel may still be writing the table: takes the page
  // numbers as they stand, and pulls their rows into L2. There must be no mask.
  FK_DEVICE Pages guess_pages() {
#pragma unroll
    for (int i = 0; i < kStages; ++i) move_on(iterator_.pop_unmasked());
    const Pages pages = read_pages<UncachedLoad>();
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      const TileRef ref = refs_[kStages + i];
      if (!ref) break;
      header(region_ + i * params_.config.stage_bytes).next_pages[lane_id()] = pages.of_stage[i];
      if (i >= params_.config.prefetch_tiles) continue;
      prefetch_to_l2(finder_.address(params_, ref.first_key(), pages.of_stage[i]),
                     own_tile().row_bytes);
    }
    return pages;
  }

  // Of the tiles that will fill the stages first.
  template <class Load>
  FK_DEVICE Pages read_pages() const {
    Pages pages;
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      const TileRef ref = refs_[kStages + i];
      if (!ref || !params_.problem.page_table) break;
      pages.of_stage[i] =
          Load::template from<uint32_t>(finder_.table_entry(params_, ref.first_key()));
    }
    return pages;
  }

  // Page numbers travel with the tile one round earlier. A plain load would queue behind the copies
  // before it, and stall the warp for a whole trip to memory.
  FK_DEVICE void look_up_pages() {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) look_ahead();
    commit_copies();
  }

  // Call it kTilesAhead times. A warp that has run out of tiles skips the stage.
  FK_DEVICE void fill_stage() {
    if (refs_[kStages]) return request();
    commit_copies();
    move_on(TileRef{});
  }

  // False when the warp has no more tiles.
  FK_DEVICE bool wait(Tile& tile) const {
    if (!refs_[0]) return false;
    tile = {refs_[0], stage(), stage() + kTileKeys * params_.config.k.pitch, &header(stage())};
    wait_for_copies<kStages - 1>();
    __syncwarp();
    return true;
  }

  // Hands the tile's stage back, to be filled with a later tile.
  FK_DEVICE void release() {
    __syncwarp();
    fill_stage();
  }

 protected:
  static FK_DEVICE bool is_k() { return lane_id() < kTileKeys; }
  FK_DEVICE DecodeTile own_tile() const {
    return either(is_k(), params_.config.k, params_.config.v);
  }
  FK_DEVICE int stage() const { return region_ + stage_offset_; }
  FK_DEVICE StageHeader& header(int of_stage) const {
    return *reinterpret_cast<StageHeader*>(
        shared_at(of_stage + params_.config.stage_bytes - sizeof(StageHeader)));
  }

  FK_DEVICE void move_on(TileRef newest) {
#pragma unroll
    for (int i = 0; i + 1 < 2 * kStages; ++i) refs_[i] = refs_[i + 1];
    refs_[2 * kStages - 1] = newest;
    if (kStages == 2) stage_offset_ ^= params_.config.stage_bytes;
  }

  // Takes the next tile, and starts copying its page numbers into the present stage. Without
  // cp.async they go to a register.
  FK_DEVICE void look_ahead() {
    const TileRef ref = iterator_.pop();
    const bool is_paged = ref && params_.problem.page_table;
    const char* entry = finder_.table_entry(params_, ref.first_key());
    if constexpr (kStages == 1) {
      next_page_ = load_if(is_paged, entry, uint32_t{0});
    } else {
      copy_if<uint32_t>(is_paged, reinterpret_cast<char*>(&header(stage()).next_pages[lane_id()]),
                        entry);
    }
    move_on(ref);
  }

  // Of this lane's row, in the tile that is requested next.
  FK_DEVICE uint64_t next_address() const {
    const uint32_t page = kStages == 1 ? next_page_ : header(stage()).next_pages[lane_id()];
    return reinterpret_cast<uint64_t>(finder_.address(params_, refs_[kStages].first_key(), page));
  }

  FK_DEVICE void request() {
    StageHeader& own = header(stage());
    const uint64_t address = next_address();
    own.sources[lane_id()] = address & ~uint64_t{15};
    own.rows[lane_id()] =
        stage() + placing_.first_row + lane_id() % kTileKeys * placing_.pitch + (address & 15);
    __syncwarp();
    kStages == 1 ? fetch_rows(own) : copy_rows(own);
    if (FK_RARELY(params_.config.k.is_awkward | params_.config.v.is_awkward))
      copy_awkward_row(address);
    look_ahead();
    commit_copies();
  }

  // Eight lanes copy eight rows, one row at a time.
  FK_DEVICE void copy_rows(const StageHeader& own) const {
    const auto [first_row, pitch, swizzle_mask, bytes] = placing_;
    const int bytes_left = bytes - lane_id() % 8 * 16;
    const int first = stage() + first_row + (lane_id() & 8) * pitch + lane_id() % 8 * 16;
#pragma unroll
    for (int pair = 0; pair < 8; pair += 2) {
      const auto two = *reinterpret_cast<const ulonglong2*>(own.sources + (lane_id() & 24) + pair);
#pragma unroll
      for (int row = pair; row < pair + 2; ++row) {
        const char* source =
            reinterpret_cast<const char*>(row == pair ? two.x : two.y) + lane_id() % 8 * 16;
        const int flipped = (row << 4 | 0x100) & swizzle_mask;  // the high bit hides row 0's zero
#pragma unroll
        for (int offset = 0; offset < kRowBytes; offset += 128) {
          stream_if(offset < bytes_left, shared_at(first + row * pitch), flipped, offset,
                    source + offset);
        }
      }
    }
  }

  // Where this lane's first chunk of one of its eight rows goes.
  FK_DEVICE char* place_of(const RowPlacing& placing, int row) const {
    const int start = stage() + placing.first_row + ((lane_id() & 8) + row) * placing.pitch;
    return shared_at((start + lane_id() % 8 * 16) ^ (row << 4 & placing.swizzle_mask));
  }

  // The same through registers, with eight loads on their way at a time. Each batch is a trip to
  // memory, so short rows are not given the loads that the longest need.
  template <int kRowChunks = ceil_div(kRowBytes, 128)>
  FK_DEVICE void fetch_rows(const StageHeader& own) const {
    if constexpr (kRowChunks > 1 && kRowChunks * 128 == kRowBytes) {
      if (fk::max(params_.config.k.copy_bytes, params_.config.v.copy_bytes) <= kRowBytes / 2)
        return fetch_rows<kRowChunks / 2>(own);
    }
    const RowPlacing placing = placing_;
    const int own_byte = lane_id() % 8 * 16, bytes_left = placing.bytes - own_byte;
#pragma unroll
    for (int done = 0; done < 8 * kRowChunks; done += 8) {
      Words<16> chunks[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = (done + i) / kRowChunks, offset = (done + i) % kRowChunks * 128;
        const auto* source = reinterpret_cast<const char*>(own.sources[(lane_id() & 24) + row]);
        chunks[i] = fetch_if<Words<16>>(offset < bytes_left, source + own_byte + offset);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = (done + i) / kRowChunks, offset = (done + i) % kRowChunks * 128;
        store_shared_if(offset < bytes_left, place_of(placing, row) + offset, chunks[i]);
      }
    }
  }

  // Each lane copies its own row: fp8 eight bytes at a time, and blocks up to their last byte.
  FK_DEVICE void copy_awkward_row(uint64_t address) const {
    const DecodeTile own = own_tile();
    const int row = lane_id() % kTileKeys, lead = int(address & 15);
    const char* source = reinterpret_cast<const char*>(address);
    const int bytes = fk::max(params_.config.k.copy_bytes, params_.config.v.copy_bytes);
#pragma unroll 1
    for (int offset = 0; offset < bytes; offset += 16) {
      if (!own.is_awkward || offset >= own.copy_bytes) continue;
      if (own.is_swizzled) {
        char* target =
            shared_at(stage() + placing_.first_row + swizzled(placing_.pitch, row, offset / 16));
        copy_if<uint2>(true, target, source + offset);
        copy_if<uint2>(offset + 8 < own.row_bytes, target + 8, source + offset + 8);
      } else {
        copy16_head(shared_at(stage() + placing_.first_row + row * placing_.pitch + offset),
                    source - lead + offset, fk::clamp(lead + own.row_bytes - offset, 0, 16),
                    either(is_k(), params_.problem.k.layout.end, params_.problem.v.layout.end));
      }
    }
  }

  const DecodeParams& params_;
  TileIterator iterator_;
  const RowFinder& finder_;
  const RowPlacing& placing_;
  int region_, stage_offset_ = 0;
  // The tiles in the stages, oldest first, then those whose page numbers are on their way.
  TileRef refs_[2 * kStages];
  uint32_t next_page_ = 0;
};

}  // namespace fatattn::kernels
