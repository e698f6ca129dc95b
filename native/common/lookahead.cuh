// Finds keys' rows well ahead of the tiles that copy them.
#pragma once

#include "common/latent_pool.h"
#include "fatkernels/ptx/grid.cuh"

namespace fatattn::kernels {

using namespace fk::ptx;

// kLanes neighbouring lanes want the same key of each tile, and each finds it for another tile.
// That takes two steps, a round apart. `keys.entry(tile)` loads a slot or a page, and
// `keys.row(tile, entry)` gives its row, whose head is null for a skipped key. A whole warp calls
// these.
template <int kLanes>
class Lookahead {
 public:
  template <class Keys>
  FK_DEVICE void start(const Keys& keys) {
    entry_ = keys.entry(fresh_lane_id() % kLanes);
  }

  // Before each tile's rows are taken, in order from 0.
  template <class Keys>
  FK_DEVICE void prepare(uint32_t tile, const Keys& keys) {
    if (tile % kLanes) return;
    const int own = tile + fresh_lane_id() % kLanes;
    row_ = keys.row(own, entry_);
    entry_ = keys.entry(own + kLanes);
  }

  // One of a key's lanes has its row.
  FK_DEVICE bool has_row(uint32_t tile) const { return (fresh_lane_id() ^ tile) % kLanes == 0; }
  FK_DEVICE LatentRow row() const { return row_; }

  // Of the key that lanes from kLanes * key want.
  FK_DEVICE char* head(uint32_t tile, int key) const { return taken(row_.head, tile, key); }
  FK_DEVICE char* tail(uint32_t tile, int key) const { return taken(row_.tail, tile, key); }

  // Bit kLanes * key is set for each that is not skipped.
  FK_DEVICE uint32_t real_keys(uint32_t tile) const {
    constexpr uint32_t kFirstLanes = ~0u / ((1u << kLanes) - 1);
    return __ballot_sync(kAllLanes, row_.head != nullptr) >> tile % kLanes & kFirstLanes;
  }

 private:
  static FK_DEVICE char* taken(char* own, uint32_t tile, int key) {
    return reinterpret_cast<char*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), kLanes * key + tile % kLanes));
  }

  int32_t entry_;
  LatentRow row_{};
};

}  // namespace fatattn::kernels
