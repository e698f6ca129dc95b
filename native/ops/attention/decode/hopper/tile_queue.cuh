// A warp's tiles, in batches of 32. Lane i finds the page of the i-th, and what the mask does to
// it.
#pragma once

#include "ops/attention/decode/hopper/shares.cuh"
#include "ops/attention/decode/tile.cuh"

namespace fatattn::kernels::hopper {

// Reads a mask for one tile in each lane. The mask is the same for all heads, and a tile's part of
// each row is aligned.
class MaskScan {
 public:
  MaskScan() = default;

  // Starts the loads of the first query's part.
  FK_DEVICE MaskScan(const Mask& mask, const Share& share, int32_t key, int first_query,
                     int last_query) {
    const int size = int(mask.key_stride);
    is_covered_ = (key < share.segment.keys.end) & (key + kTileKeys <= int32_t(mask.keys)) &
                  (last_query < int32_t(mask.queries));
    last_chunk_ = (last_query - first_query + 1) * size - 1;
    first_ = stepped(mask.covered_row(share.request.index, 0, first_query), key, size);
    pending_[0] = load_chunk_if<Words<16>>(is_covered_, first_);
    pending_[1] = load_chunk_if<Words<16>>(is_covered_, stepped(first_, size > 1, 16));
  }

  // A bit for each lane.
  struct Verdicts {
    unsigned shown, altered;
  };

  template <int kLoads>
  FK_DEVICE Verdicts finish(const HopperParams& params) const {
    const Mask& mask = params.decode.problem.mask;
    const uint32_t neutral = mask.key_stride == 1 ? 0x01010101 : 0;
    uint32_t shown = 0, changed = 0;
    const auto take = [&](const auto& chunks) {
#pragma unroll
      for (const Words<16>& chunk : chunks) {
#pragma unroll
        for (uint32_t word : chunk.word) {
          shown |= word ^ params.hopper.hiding_word;
          changed |= word ^ neutral;
        }
      }
    };
#pragma unroll 1
    for (int done = fk::min(int(mask.key_stride), 2); done <= uniform(last_chunk_);
         done += kLoads) {
      Words<16> chunks[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) chunks[i] = load(mask, done + i);
      take(chunks);
    }
    take(pending_);
    return {__ballot_sync(kAllLanes, shown || !is_covered_),
            __ballot_sync(kAllLanes, changed || !is_covered_)};
  }

 private:
  FK_DEVICE Words<16> load(const Mask& mask, int chunk) const {
    const int size = int(mask.key_stride);
    chunk = fk::min(chunk, last_chunk_);
    const char* row = first_ + offset_of(chunk >> (size >> 1), mask.query_stride);
    return load_chunk_if<Words<16>>(is_covered_, row + uint32_t(16 * (chunk & (size - 1))));
  }

  const char* first_;
  int last_chunk_;
  bool is_covered_;
  Words<16> pending_[2];
};

class TileQueue {
 public:
  // Reads the pages of the likeliest share, while the lengths are still on their way.
  FK_DEVICE explicit TileQueue(const HopperParams& params)
      : all_(params), hopper_(params.hopper), params_(params.decode) {
    place(blockIdx.x, gridDim.x);
    page_ = read_page(blockIdx.z);
  }

  // The mask is still to be heeded.
  FK_DEVICE void start_dealt(const Share& share) {
    if (FK_RARELY(uniform(share.first_tile != blockIdx.x || share.tile_step != gridDim.x))) {
      place(share.first_tile, share.tile_step);
      page_ = read_page(share.request.index);
    }
    count(share);
  }

  // For all of the request's queries, which are few if it is dealt.
  FK_DEVICE MaskScan scan_mask(const Share& share) const {
    return {params_.problem.mask, share, own_key(), 0, share.request.queries - 1};
  }

  FK_DEVICE void heed(MaskScan::Verdicts verdicts) {
    waiting_ &= verdicts.shown;
    altered_ = verdicts.altered;
  }

  FK_DEVICE void start(const Share& share) {
    place(share.first_tile, share.tile_step);
    take_batch(share);
  }

  FK_DEVICE bool is_drained() const { return !waiting_; }
  FK_DEVICE bool has_next_batch() const { return has_next_batch_; }

  FK_DEVICE void take_next_batch(const Share& share) {
    first_ += kWarpSize * step_;
    take_batch(share);
  }

  // No tile, if the batch is drained.
  FK_DEVICE TileRef pop(uint32_t& page) {
    const int index = __ffs(waiting_) - 1;
    const int32_t bits = 2 * kTileKeys * (first_ + index * step_) + (altered_ >> (index & 31) & 1);
    waiting_ &= waiting_ - 1;
    page = __shfl_sync(kAllLanes, page_, index);
    return {bits | index >> 31};
  }

 private:
  FK_DEVICE void place(int32_t block_first, int32_t block_step) {
    first_ = block_first + fresh_warp_id() * block_step;
    step_ = warp_count() * block_step;
  }

  FK_DEVICE int32_t own_key() const { return (first_ + lane_id() * step_) * kTileKeys; }

  // The low half of an int64 entry is the whole page number.
  FK_DEVICE uint32_t read_page(int32_t request) const {
    const Indices& table = params_.problem.page_table;
    if (!table) return 0;
    const int32_t entry = params_.config.page_size.quotient(own_key());
    return load_if(entry <= hopper_.last_page, table.entry(entry, request), uint32_t{0});
  }

  FK_DEVICE void count(const Share& share) {
    const auto [begin, end] = share.segment.keys;
    waiting_ = __ballot_sync(kAllLanes, own_key() < end && begin < end);
    has_next_batch_ = waiting_ == kAllLanes;
    altered_ = 0;
  }

  FK_DEVICE void take_batch(const Share& share) {
    page_ = read_page(share.request.index);
    count(share);
    if (!params_.problem.mask) return;
    const MaskScan scan(params_.problem.mask, share, own_key(), share.row(params_.config, 0).query,
                        share.row(params_.config, share.rows).query);
    heed(scan.finish<2>(all_));
  }

  const HopperParams& all_;
  const HopperConfig& hopper_;
  const DecodeParams& params_;
  int32_t first_, step_;  // in tiles
  uint32_t page_;
  unsigned waiting_, altered_;  // a bit for each tile of the batch
  bool has_next_batch_;
};

}  // namespace fatattn::kernels::hopper
