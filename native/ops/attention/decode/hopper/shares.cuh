// Which keys and rows a block takes. Every warp works that out for itself, so that none waits for
// another before its first loads.
//
// Where the requests are about equally long, each has a layer of the grid, and its tiles are dealt
// to the parts in turn. A warp then knows its first pages before it knows any length. Other batches
// go by stream-K; see split.h.
#pragma once

#include "ops/attention/common/tile_scheduler.cuh"
#include "ops/attention/decode/hopper/params.h"

namespace fatattn::kernels::hopper {

// A block's part of one request.
struct Share {
  SplitRequest request;
  Segment segment;                // no key outside it is read
  int32_t first_tile, tile_step;  // tiles start at multiples of their size
  int first_row, rows;
  bool is_clustered;

  // Rows past the end repeat the last one, and are never written.
  FK_DEVICE QueryHead row(const DecodeConfig& config, int index) const {
    const int packed = first_row + fk::min(index, rows - 1);
    return {config.group.quotient(packed),
            kv_head(config) * config.group.value() + config.group.remainder(packed)};
  }

  static FK_DEVICE int kv_head(const DecodeConfig& config) {
    return config.row_blocks.quotient(blockIdx.y);
  }
};

template <int kRows>
class Shares {
 public:
  FK_DEVICE explicit Shares(const HopperParams& params)
      : hopper_(params.hopper), params_(params.decode), problem_(params.decode.problem) {}

  // It has no rows unless the batch is dealt.
  FK_DEVICE Share dealt() {
    const SplitRequest request = problem_.request(int32_t(blockIdx.z));
    is_dealt_ = hopper_.may_deal && is_even();
    const Tiles tiles(problem_, request);
    const int part = blockIdx.x, most = gridDim.x;
    const int parts = hopper_.is_clustered
                          ? most
                          : fk::clamp(params_.split.min_tiles.ceil_quotient(tiles.count), 1, most);
    const int rows = fk::clamp(request.queries * problem_.group - own_first_row(), 0, kRows);
    return {request,
            {tiles.keys, {request.index * most, hopper_.is_clustered ? 1 : parts, 1}, part},
            int32_t(uint32_t(tiles.keys.begin) / kTileKeys) + part,
            parts,
            own_first_row(),
            is_dealt_ && part < parts ? rows : 0,
            hopper_.is_clustered};
  }

  FK_DEVICE bool is_dealt() const { return is_dealt_; }

  // By stream-K. It has no rows if there are no more.
  FK_DEVICE Share next(bool is_first, TileScheduler& kept) const {
    TileScheduler scheduler{};
    if (uniform(is_first)) {
      scheduler.start(problem_, params_.split, blockIdx.z * gridDim.x + blockIdx.x, requests());
    } else {
      scheduler = kept;
    }
    Work work{};
    Work::RowRange rows{};
#pragma unroll 1
    while (uniform(rows.count == 0 && scheduler.has_more(problem_))) {
      if (!scheduler.take(problem_, params_.split, requests(), work)) continue;
      rows = work.rows(problem_.group, own_first_row(), kRows);
    }
    __syncwarp();
    if (lane_id() == 0) kept = scheduler;
    return {work.request, work.segment, work.segment.keys.begin / kTileKeys, 1, rows.first,
            rows.count,   false};
  }

 private:
  FK_DEVICE auto requests() const {
    return [this](int32_t index) { return problem_.request(index); };
  }
  FK_DEVICE int own_first_row() const {
    return params_.config.row_blocks.remainder(blockIdx.y) * kRows;
  }

  FK_DEVICE bool is_even() const {
    if (!params_.split.is_stream_k) return true;
    uint32_t total = 0, longest = 0;
    bool is_usual = true;
#pragma unroll 1
    for (uint32_t first = 0; first < gridDim.z; first += kWarpSize) {
      const uint32_t index = first + lane_id();
      const SplitRequest request = problem_.request(int32_t(fk::min(index, gridDim.z - 1)));
      const uint32_t keys = fk::min(request.keys, int32_t(problem_.window_left));
      is_usual &= params_.split.serves(request) && !params_.split.is_overlong(request);
      total += index < gridDim.z ? keys : 0;
      longest = fk::max(longest, keys);
    }
    const float most = float(lanes_total(total)) * hopper_.longest_share + hopper_.slack_keys;
    return __all_sync(kAllLanes, is_usual && float(longest) <= most);
  }

  const HopperConfig& hopper_;
  const DecodeParams& params_;
  const AttentionProblem& problem_;
  bool is_dealt_;
};

}  // namespace fatattn::kernels::hopper
