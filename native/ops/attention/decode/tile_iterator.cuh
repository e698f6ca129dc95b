// The order in which one warp takes its tiles. Tiles that the mask hides from all of the block's
// rows are dropped here, before anything is read from the cache.
#pragma once

#include "ops/attention/decode/block.cuh"
#include "ops/attention/decode/tile.cuh"

namespace fatattn::kernels {

class TileIterator {
 public:
  FK_DEVICE TileIterator(const DecodeParams& params, const DecodeBlock& block)
      : params_(params),
        block_(block),
        next_key_(uniform(block.work.segment.keys.begin + threadIdx.x / kWarpSize * kTileKeys)) {}

  FK_DEVICE TileRef pop() {
    return FK_RARELY(params_.problem.mask) ? pop_visible() : pop_unmasked();
  }

  FK_DEVICE TileRef pop_unmasked() {
    const TileRef ref = next_key_ < end_key() ? TileRef{2 * next_key_} : TileRef{};
    next_key_ += key_step();
    return ref;
  }

 private:
  static FK_DEVICE int32_t key_step() { return warp_count() * kTileKeys; }
  FK_DEVICE int32_t peek(int ahead) const { return next_key_ + ahead * key_step(); }
  FK_DEVICE int32_t end_key() const { return uniform(block_.work.segment.keys.end); }

  FK_DEVICE TileRef pop_visible() {
    unsigned waiting;
    while (!(waiting = __ballot_sync(kAllLanes, bool(scanned_)))) {
      if (next_key_ >= end_key()) return TileRef{};
      scanned_ = scan();
      next_key_ += kWarpSize * key_step();
    }
    const int first = __ffs(waiting) - 1;
    const TileRef ref{__shfl_sync(kAllLanes, scanned_.bits, first)};
    if (lane_id() == first) scanned_ = TileRef{};
    return ref;
  }

  // Looks at the mask over the next 32 tiles, and gives lane i a reference to the i-th.
  FK_DEVICE TileRef scan() const {
    const Mask& mask = params_.problem.mask;
    const int32_t begin = block_.work.keys.begin, end = block_.work.keys.end;
    // Hidden keys come in long runs. Dealing the tiles out as columns of a table of 32 gives every
    // block its part of the rest.
    const uint32_t tile = uint32_t(peek(lane_id()) - begin) / kTileKeys;
    const uint32_t tiles = ceil_div(uint32_t(end - begin), kTileKeys);
    const uint32_t dealt = tile < tiles / 32 * 32 ? tile % 32 * (tiles / 32) + tile / 32 : tile;
    const int32_t own_key = begin + dealt * kTileKeys;
    const int count = __popc(__ballot_sync(kAllLanes, peek(lane_id()) < end_key()));

    const int size = element_bytes(mask.type);
    const uint32_t hiding = mask.type == Type::kBool  ? 0
                            : mask.type == Type::kF16 ? 0xfc00
                                                      : 0xff800000 >> (32 - 8 * size);
    const uint32_t neutral = mask.type == Type::kBool;
    const int32_t last = fk::min(end, int32_t(mask.keys)) - 1;
    // A bit per tile, from this lane's keys. Those past the mask are all shown.
    uint32_t shown = uint32_t(fk::min(own_key + kTileKeys, end) - 1 > last) << lane_id();
    uint32_t changed = 0;
    const char* previous = nullptr;
#pragma unroll 1
    for (int row = 0; row < uniform(block_.rows); ++row) {
      const char* mask_row = mask.row(block_.work.request.index, block_.head(params_.config, row),
                                      block_.query(params_.config, row));
      if (!mask_row) shown = ~0u;
      if (__all_sync(kAllLanes, !mask_row || mask_row == previous)) continue;
      previous = mask_row;
      constexpr int kLoads = 4;  // in flight together, each over two tiles
#pragma unroll 1
      for (int first = 0; first < count; first += 2 * kLoads) {
        uint32_t bits[kLoads] = {};
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const int32_t key =
              __shfl_sync(kAllLanes, own_key, first + 2 * i + lane_id() / kTileKeys);
          const char* element =
              mask_row + offset_of(fk::min(key + lane_id() % kTileKeys, last), mask.key_stride);
          if (size == 1) bits[i] = load_as<uint8_t>(element);
          if (size == 2) bits[i] = load_as<uint16_t>(element);
          if (size == 4) bits[i] = load_as<uint32_t>(element);
        }
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          shown |= uint32_t(bits[i] != hiding) << (first + 2 * i + lane_id() / kTileKeys);
          changed |= uint32_t(bits[i] != neutral) << (first + 2 * i + lane_id() / kTileKeys);
        }
      }
    }
    shown = lanes_or(shown) >> lane_id();
    changed = lanes_or(changed) >> lane_id();
    return lane_id() < count && shown & 1 ? TileRef{2 * own_key + int32_t(changed & 1)} : TileRef{};
  }

  const DecodeParams& params_;
  const DecodeBlock& block_;
  int32_t next_key_;
  TileRef scanned_;
};

}  // namespace fatattn::kernels
