// What a warp of the mma kernel knows of its item's tiles.
#pragma once

#include "ops/attention/prefill/rows.cuh"

namespace fatattn::kernels::prefill {

// Which tiles a warp's rows see, and which of those are plain. Each bound is kept in one lane of
// the same register: three registers would spill on sm_86 and sm_89.
class WarpTiles {
 public:
  FK_DEVICE WarpTiles(const PlainTiles& plain, int end)
      : bounds_(lane_id() == kFirstPlain ? plain.first()
                : lane_id() == kEndPlain ? plain.end()
                                         : end) {}

  FK_DEVICE bool sees(Step step) const { return step.tile < bound(kEnd); }
  FK_DEVICE bool is_plain(Step step) const {
    return (step.tile >= bound(kFirstPlain)) & (step.tile < bound(kEndPlain)) & !step.is_masked;
  }

  // Tiles come last first, so the others stay as they were.
  FK_DEVICE void exclude(Step step) { bounds_ = lane_id() == kEndPlain ? step.tile : bounds_; }

  // Runs are made of tiles that are plain for the whole block.
  FK_DEVICE void allow_runs(int first, int end) {
    bounds_ = lane_id() == kFirstRun ? first : lane_id() == kEndRun ? end : bounds_;
  }
  // The length of the longest that goes down from `top`, and not below `lowest`.
  FK_DEVICE int run_from(int top, int lowest) const {
    const int first = fk::max(bound(kFirstRun), lowest);
    return top < bound(kEndRun) ? fk::min(top + 1 - first, kMostRunTiles) : 0;
  }

 private:
  enum Lane { kFirstPlain, kEndPlain, kEnd, kFirstRun, kEndRun };

  FK_DEVICE int bound(Lane lane) const { return __shfl_sync(kAllLanes, bounds_, lane); }

  int bounds_;
};

}  // namespace fatattn::kernels::prefill
