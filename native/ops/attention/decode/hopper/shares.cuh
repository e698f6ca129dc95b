// Which keys and rows a block takes. Every warp works that out for itself, so that none waits for
// another before its first loads.
//
// Where the requests are about equally long, each has a layer of the grid, and its tiles are dealt
// to the parts in turn. A warp then knows its first pages before it knows any length. Other batches
// go by stream-K; see split.h.
#pragma once

#include "fatkernels/ptx/copy.cuh"
#include "ops/attention/common/tile_scheduler.cuh"
#include "ops/attention/decode/hopper/params.h"

namespace fatattn::kernels::hopper {

// A block's part of one request.
struct Share {
  SplitRequest request;
  Segment segment;                // no key outside it is read
  int32_t first_tile, tile_step;  // tiles start at multiples of their size
  int first_row, rows;
  Meeting meeting;
  bool is_dealt;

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

// A request whose lengths are on their way.
class PendingRequest {
 public:
  PendingRequest() = default;
  FK_DEVICE PendingRequest(const AttentionProblem& problem, int32_t index)
      : index_(index), keys_(int32_t(problem.max_keys)), end_query_(int32_t(problem.max_queries)) {
    if (problem.kv_lens) keys_ = entry(problem.kv_lens, index);
    if (!problem.cu_seqlens_q) return;
    first_query_ = entry(problem.cu_seqlens_q, index);
    end_query_ = entry(problem.cu_seqlens_q, index + 1);
  }

  // As AttentionProblem::request gives it.
  FK_DEVICE SplitRequest get(const HopperParams& params) const {
    const AttentionProblem& problem = params.decode.problem;
    const int32_t first = fk::clamp(first_query_, 0, params.hopper.all_queries);
    const int32_t end = fk::clamp(end_query_, first, params.hopper.all_queries);
    return {index_, first, fk::min(end - first, int32_t(problem.max_queries)), 0,
            fk::clamp(keys_, 0, int32_t(problem.max_keys))};
  }

 private:
  static FK_DEVICE int32_t entry(const Indices& vector, int32_t index) {
    return load_if(true, vector.entry(index, 0), uint32_t{0});
  }

  int32_t index_, keys_, first_query_ = 0, end_query_;
};

template <int kRows>
class Shares {
 public:
  FK_DEVICE explicit Shares(const HopperParams& params)
      : all_(params),
        hopper_(params.hopper),
        params_(params.decode),
        problem_(params.decode.problem),
        own_(problem_, blockIdx.z) {
    if (params_.split.is_stream_k) peer_ = {problem_, fk::min<int32_t>(lane_id(), gridDim.z - 1)};
  }

  // The dealt share's queries, unless they are packed. It waits for no length.
  FK_DEVICE Share likely() const {
    const int32_t queries = int32_t(problem_.max_queries);
    return {{int32_t(blockIdx.z), 0, queries}, {}, 0, 0, own_first_row(), own_rows(queries)};
  }

  // It has no rows unless the batch is dealt.
  FK_DEVICE Share dealt() {
    const SplitRequest request = own_.get(all_);
    is_dealt_ = hopper_.may_deal && is_even();
    const Tiles tiles(problem_, request);
    const int part = blockIdx.x, most = gridDim.x;
    const bool is_counted = hopper_.meeting == Meeting::kCounter;
    const int parts =
        is_counted ? fk::clamp(params_.split.min_tiles.ceil_quotient(tiles.count), 1, most) : most;
    return {request,
            {tiles.keys, {request.index * most, is_counted ? parts : 1, 1}, part},
            int32_t(uint32_t(tiles.keys.begin) / kTileKeys) + part,
            parts,
            own_first_row(),
            is_dealt_ && part < parts ? own_rows(request.queries) : 0,
            hopper_.meeting,
            true};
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
    return {work.request,
            work.segment,
            work.segment.keys.begin / kTileKeys,
            1,
            rows.first,
            rows.count,
            Meeting::kCounter,
            false};
  }

 private:
  FK_DEVICE auto requests() const {
    return [this](int32_t index) { return problem_.request(index); };
  }
  FK_DEVICE int own_first_row() const {
    return params_.config.row_blocks.remainder(blockIdx.y) * kRows;
  }

  FK_DEVICE int own_rows(int32_t queries) const {
    return fk::clamp(queries * problem_.group - own_first_row(), 0, kRows);
  }

  FK_DEVICE bool is_even() const {
    if (!params_.split.is_stream_k) return true;
    uint32_t total = 0, longest = 0;
    bool is_usual = true;
    const auto add = [&](const PendingRequest& peer, uint32_t index) {
      const SplitRequest request = peer.get(all_);
      const uint32_t keys = fk::min(request.keys, int32_t(problem_.window_left));
      is_usual &= params_.split.serves(request) & !params_.split.is_overlong(request);
      total += index < gridDim.z ? keys : 0;
      longest = fk::max(longest, keys);
    };
    add(peer_, lane_id());
#pragma unroll 1
    for (uint32_t first = kWarpSize; first < gridDim.z; first += kWarpSize)
      add({problem_, int32_t(fk::min(first + lane_id(), gridDim.z - 1))}, first + lane_id());
    const float most = float(lanes_total(total)) * hopper_.longest_share + hopper_.slack_keys;
    return __all_sync(kAllLanes, is_usual && float(longest) <= most);
  }

  const HopperParams& all_;
  const HopperConfig& hopper_;
  const DecodeParams& params_;
  const AttentionProblem& problem_;
  const PendingRequest own_;
  PendingRequest peer_;
  bool is_dealt_;
};

}  // namespace fatattn::kernels::hopper
