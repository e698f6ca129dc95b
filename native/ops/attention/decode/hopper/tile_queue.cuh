// A warp's tiles, in batches of 32. Lane i finds the page of the i-th, and what the mask does to
// it.
#pragma once

#include "ops/attention/decode/hopper/shares.cuh"
#include "ops/attention/decode/tile.cuh"

namespace fatattn::kernels::hopper {

class TileQueue {
 public:
  // Reads the pages of the likeliest share, while the lengths are still on their way.
  FK_DEVICE explicit TileQueue(const HopperParams& params)
      : hopper_(params.hopper), params_(params.decode) {
    place(blockIdx.x, gridDim.x);
    page_ = read_page(blockIdx.z);
  }

  FK_DEVICE void start(const Share& share, bool is_first) {
    const int32_t guessed_first = first_, guessed_step = step_;
    place(share.first_tile, share.tile_step);
    const bool is_guessed = is_first && first_ == guessed_first && step_ == guessed_step &&
                            share.request.index == blockIdx.z;
    if (FK_RARELY(uniform(!is_guessed))) page_ = read_page(share.request.index);
    survey(share);
  }

  FK_DEVICE bool is_drained() const { return !waiting_; }
  FK_DEVICE bool has_next_batch() const { return has_next_batch_; }

  FK_DEVICE void take_next_batch(const Share& share) {
    first_ += kWarpSize * step_;
    page_ = read_page(share.request.index);
    survey(share);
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
    const int32_t entry = params_.config.page_size.quotient(own_key());
    return load_if(entry <= hopper_.last_page, table.entry(entry, request), uint32_t{0});
  }

  FK_DEVICE void survey(const Share& share) {
    const auto [begin, end] = share.segment.keys;
    const bool exists = own_key() < end && begin < end;
    waiting_ = __ballot_sync(kAllLanes, exists);
    has_next_batch_ = waiting_ == kAllLanes;
    altered_ = 0;
    if (params_.problem.mask) scan_mask(share, exists);
  }

  // The mask is the same for all heads, and a tile's part of each row is aligned.
  FK_DEVICE void scan_mask(const Share& share, bool exists) {
    const Mask& mask = params_.problem.mask;
    const int first_query = share.row(params_.config, 0).query;
    const int last_query = share.row(params_.config, share.rows).query;
    const bool is_covered =
        exists && own_key() + kTileKeys <= int32_t(mask.keys) && last_query < int32_t(mask.queries);
    const int size = int(mask.key_stride), size_bits = size / 2;
    const int last_chunk = uniform((last_query - first_query + 1) * size - 1);
    const char* first =
        mask.covered_row(share.request.index, 0, first_query) + offset_of(own_key(), size);
    const uint32_t neutral = size == 1 ? 0x01010101 : 0;
    uint32_t shown = 0, changed = 0;
    constexpr int kLoads = 2;
#pragma unroll 1
    for (int done = 0; done <= last_chunk; done += kLoads) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int chunk = fk::min(done + i, last_chunk);
        const char* at =
            first + offset_of(chunk >> size_bits, mask.query_stride) + 16 * (chunk & (size - 1));
        const Words<16> bits = is_covered ? load_as<Words<16>>(at) : Words<16>{};
#pragma unroll
        for (uint32_t word : bits.word) {
          shown |= word ^ hopper_.hiding_word;
          changed |= word ^ neutral;
        }
      }
    }
    waiting_ &= __ballot_sync(kAllLanes, shown || !is_covered);
    altered_ = __ballot_sync(kAllLanes, changed || !is_covered);
  }

  const HopperConfig& hopper_;
  const DecodeParams& params_;
  int32_t first_, step_;  // in tiles
  uint32_t page_;
  unsigned waiting_, altered_;  // a bit for each tile of the batch
  bool has_next_batch_;
};

}  // namespace fatattn::kernels::hopper
