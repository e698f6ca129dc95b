// K or V over a run of tiles, for Turing. Its tiles are so short that finding their rows one by one
// would take as long as multiplying them, so a run's addresses are worked out together.
#pragma once

#include "ops/attention/prefill/gather.cuh"

namespace fatattn::kernels::prefill {

// What a warp keeps in shared memory during a run, to spare its registers.
template <int kRows>
struct RunScratch {
  const char *keys[kMostRunTiles], *values[kMostRunTiles];
  float4 softmax[kRows / 16][8];
};

// The first kWarps warps each load an equal stretch of a tile's rows, four rows at a time.
template <int kKeys, int kDim, bool kIsBf16, int kWarps>
class RunRows {
 public:
  using Source = Gather<kKeys, kDim, kIsBf16, kWarps>;
  static constexpr int kOwnRows = kKeys / kWarps, kPasses = kOwnRows / 4;

  // K and V take turns in the same registers, which keeps ptxas from loading both at once.
  using Fetched = Words<16>[kPasses * Source::kSlabs];

  // The rows need no conversion, and a stretch lies in one page and within 32 bits.
  static FK_DEVICE bool suit(const Source& source) {
    return !source.converts() & (uint64_t(source.cache.token_stride) <= UINT32_MAX / kOwnRows) &
           (source.params.problem.page_size % kOwnRows == 0);
  }

  // Tiles are counted from `lowest`, and all of their keys must be usable. The warp then syncs.
  FK_DEVICE RunRows(const Source& source, int lowest, uint32_t lane, const char** stretches)
      : source_(source), lane_(lane), stretches_(stretches) {
    stretches[lane] = source.row_of((lowest + lane) * kKeys + first_row());
  }

  FK_DEVICE void fetch(int tile, Words<16>* fetched) const {
    const uint32_t stride = uint32_t(source_.cache.token_stride);
    const char* first = stretches_[tile] + (lane_ / 8 * stride + lane_ % 8 * 16);
    for_each([&](int i, int pass, int slab, bool is_real) {
      fetched[i] = fetch_if(is_real, first + 4 * pass * stride + slab * kSlabRowBytes, fetched[i]);
    });
  }

  FK_DEVICE void place(SharedTile<kKeys> tile, const Words<16>* fetched) const {
    const uint32_t lane = fresh_lane_id();
    for_each([&](int i, int pass, int slab, bool is_real) {
      store_shared_if(is_real, tile.at(first_row() + 4 * pass + lane / 8, lane % 8, slab),
                      fetched[i]);
    });
  }

 private:
  FK_DEVICE uint32_t first_row() const { return uint32_t(source_.warp) % kWarps * kOwnRows; }

  template <class Action>
  FK_DEVICE void for_each(Action action) const {
#pragma unroll
    for (int i = 0; i < kPasses * Source::kSlabs; ++i) {
      const int slab = i % Source::kSlabs, channel = slab * kSlabChannels + kVec8 * (lane_ % 8);
      action(i, i / Source::kSlabs, slab,
             (source_.warp < kWarps) & (channel < int(source_.cache.layout.channels)));
    }
  }

  const Source source_;
  const uint32_t lane_;
  const char* const* stretches_;
};

}  // namespace fatattn::kernels::prefill
