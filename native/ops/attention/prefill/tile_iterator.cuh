// Walks an item's tiles of keys from last to first, leaving out those that the mask hides. Every
// warp that takes part walks on its own, and finds the same tiles.
#pragma once

#include "fatkernels/ptx/grid.cuh"
#include "ops/attention/prefill/params.h"

namespace fatattn::kernels::prefill {

using namespace fk::ptx;

// Which of bool and int spares a main loop's registers differs between the kernels.
template <class Flag>
struct StepOf {
  int tile;
  Flag is_masked;  // the mask must be read for it
  Flag exists;

  FK_DEVICE StepOf<bool> plain() const { return {tile, bool(is_masked), bool(exists)}; }
};
using Step = StepOf<bool>;

class TileIterator {
 public:
  FK_DEVICE TileIterator(const PrefillParams& params, const PrefillWork& work)
      : params_(params),
        work_(work),
        first_(uniform(work.first_tile)),
        tile_(uniform(work.end_tile)) {}

  template <class Flag = bool>
  FK_DEVICE StepOf<Flag> next() {
    int found = 0;
    if (FK_RARELY(params_.problem.mask)) {
      found = summary().columns ? skip_hidden() : MaskSummary::kSomeAltered;
    }
    --tile_;
    return {tile_, Flag(found & MaskSummary::kSomeAltered), tile_ >= first_};
  }

  FK_DEVICE int tile() const { return tile_; }
  FK_DEVICE int skip(int tiles) { return tile_ -= tiles; }

  // How many of the next 32 tiles the mask leaves alone, before one that it does not.
  FK_DEVICE int unaltered_tiles() const {
    if (!FK_RARELY(params_.problem.mask)) return kWarpSize;
    if (!summary().columns) return 0;
    return __clz(__brev(__ballot_sync(kAllLanes, next_flags() != MaskSummary::kSomeSeen)));
  }

 private:
  FK_DEVICE const MaskSummary& summary() const { return params_.config.summary; }

  // Each lane has one of the next 32 tiles.
  FK_DEVICE int next_flags() const {
    const int own = fk::max(tile_ - 1 - fresh_lane_id(), first_);
    return summary().cells[work_.first_cell + summary().column(own)];
  }

  // Gives the flags of the tile that it stops before.
  FK_DEVICE int skip_hidden() {
#pragma unroll 1
    for (; tile_ > first_; tile_ -= kWarpSize) {
      const int flags = next_flags();
      if (const unsigned seen = __ballot_sync(kAllLanes, flags & MaskSummary::kSomeSeen)) {
        tile_ -= __ffs(seen) - 1;
        return uniform(__shfl_sync(kAllLanes, flags, __ffs(seen) - 1));
      }
    }
    return 0;
  }

  const PrefillParams& params_;
  const PrefillWork& work_;
  const int first_;
  int tile_;
};

}  // namespace fatattn::kernels::prefill
