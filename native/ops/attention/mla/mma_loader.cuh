// The pipeline of the mma.sync kernel, and its loading. A segment passes through it as its queries,
// 16 rows to an entry, and then its tiles. An entry is known by its first key, so those of the
// queries come before the segment's keys.
#pragma once

#include "ops/attention/mla/loader.cuh"

namespace fatattn::kernels::mla {

// Says when a stage's loads have landed. Turing has no such barriers, and needs none: its loads are
// synchronous, and with three stages the block syncs between a tile's load and its use. That is
// not so for the first tiles, nor for one that is converted a turn ahead.
class FullStages {
 public:
  static constexpr bool kHasBarriers = kArch >= 80;

  FK_DEVICE void init() {
    if constexpr (kHasBarriers)
      for (Barrier& barrier : barriers_) barrier.init(kMlaTeamWarps * kWarpSize);
  }
  FK_DEVICE void arrive(int stage) {
    if constexpr (kHasBarriers) barriers_[stage].arrive_when_copied();
  }
  FK_DEVICE void wait(PipelineState place) {
    if constexpr (kHasBarriers) barriers_[place.stage].wait(place.phase);
  }

 private:
  Barrier barriers_[kMostMlaStages];
};

// Shared memory is this, the pipeline, and each team's exchange.
struct MmaHeader {
  MlaBlock block;
  FullStages full;
};
static_assert(sizeof(MmaHeader) <= kMlaMmaHeaderBytes);

FK_DEVICE MmaHeader& header() { return *reinterpret_cast<MmaHeader*>(shared_at(0)); }

template <int kKeys>
class PipelineLoader {
 public:
  FK_DEVICE PipelineLoader(const MlaParams& params, KeyRange<int32_t> keys)
      : params_(params), keys_(keys) {}

  static FK_DEVICE SharedTile<kKeys> tile(int stage) {
    return {shared_at(kMlaMmaHeaderBytes + stage * kKeys * kLatentRowBytes)};
  }

  // A segment without keys has no entries.
  FK_DEVICE int32_t first_key() const {
    return keys_.begin -
           (keys_.begin < keys_.end ? params_.config.block_rows.value() / 16 * kKeys : 0);
  }

  FK_DEVICE void fill_pipeline(PipelineState place) {
    if (keys_.begin >= keys_.end) return;
    iterator_ = {params_, header().block, fresh_lane_id() % kKeys};
#pragma unroll 1
    for (int entry = 0; entry < params_.config.stages; ++entry) {
      load(first_key() + entry * kKeys, place.stage);
      place.advance(params_.config.stages);
    }
  }

  // Entries must come in order. Those past the end are ignored.
  FK_DEVICE void load(int32_t key, int stage) {
    if (!FK_RARELY(key < keys_.begin)) return load_tile(key, stage);
    const int row = (key - first_key()) / kKeys * 16 + fresh_lane_id() % 16;
    copy_rows<16, false>(header().block.query(params_, row), stage);
  }

  // The same, for an entry that is past the queries.
  FK_DEVICE void load_tile(int32_t key, int stage) {
    if (key >= keys_.end) return;
    copy_rows<kKeys, true>(iterator_.next(params_, header().block).address(params_), stage);
  }

 private:
  // Lane i has found row i.
  template <int kRows, bool kIsReadOnce>
  static FK_DEVICE void copy_rows(RowAddress found, int stage) {
    const int first = threadIdx.x / kWarpSize % kMlaTeamWarps * 4 + fresh_lane_id() / 8;
#pragma unroll
    for (int done = 0; done < kRows; done += 4 * kMlaTeamWarps)
      copy_row<kIsReadOnce>(found.of_lane(first + done), first + done, tile(stage));
    header().full.arrive(stage);
  }

  const MlaParams& params_;
  const KeyRange<int32_t> keys_;
  RowIterator<kKeys> iterator_{};
};

}  // namespace fatattn::kernels::mla
