// Which keys and rows a block takes. Every warp works that out for itself, with a request in each
// lane. A request gets parts in proportion to its keys, and at least one.
#pragma once

#include "fatkernels/ptx/copy.cuh"
#include "ops/attention/common/params.h"
#include "ops/attention/wave/params.h"

namespace fatattn::kernels::wave {

using namespace fk::ptx;

struct Share {
  int32_t request, first_query;
  int32_t first_position;  // of its first query among the keys
  int32_t all_rows;        // of one KV head; none if the block has no share
  KeyRange<int32_t> keys;
  int part, parts;

  // Tiles are made of runs of 16 keys, which start at multiples of 16 and so never straddle a page.
  FK_DEVICE int32_t first_key() const { return keys.begin & -kTileKeys; }
  FK_DEVICE int tiles(int tile_keys) const {
    return keys.begin < keys.end ? ceil_div(uint32_t(keys.end - first_key()), tile_keys) : 0;
  }

  static FK_DEVICE int kv_head(const WaveParams& params) {
    return params.row_blocks.quotient(blockIdx.x);
  }

  FK_DEVICE char* row_of(const WaveParams& params, const WaveRows& rows, int32_t row) const {
    return rows.at(request, first_query + params.group.quotient(row), head(params, row));
  }
  static FK_DEVICE int head(const WaveParams& params, int32_t row) {
    return kv_head(params) * params.group.value() + params.group.remainder(row);
  }

  FK_DEVICE KeyRange<int32_t> visible(const WaveParams& params, int32_t row) const {
    const int32_t position = first_position + params.group.quotient(row);
    return {fk::max(position - params.window_left, keys.begin),
            fk::min(position + params.window_right + 1, keys.end)};
  }
};

// A request whose lengths are on their way.
class LaneRequest {
 public:
  FK_DEVICE explicit LaneRequest(const WaveParams& params) {
    const bool is_real = lane_id() < params.batch;
    const auto entry = [&](const char* vector, int next, int32_t otherwise) {
      return load_if(vector && is_real, vector + 4 * (lane_id() + next), uint32_t(otherwise));
    };
    keys_ = entry(params.kv_lens, 0, params.max_keys);
    first_query_ = entry(params.cu_seqlens_q, 0, 0);
    end_query_ = entry(params.cu_seqlens_q, 1, is_real ? params.max_queries : 0);
  }

  FK_DEVICE Share share(const WaveParams& params, int tile_keys) const {
    // As AttentionProblem::request clamps them.
    const int32_t keys = fk::clamp(keys_, 0, params.max_keys);
    const int32_t first_query = fk::clamp(first_query_, 0, params.all_queries);
    const int32_t queries = fk::min(
        fk::clamp(end_query_, first_query, params.all_queries) - first_query, params.max_queries);
    const int32_t begin = fk::max(keys - queries - params.window_left, 0);
    const int32_t runs = ceil_div(uint32_t(keys), kTileKeys) - uint32_t(begin) / kTileKeys;
    // One with more queries than were planned takes several rounds, and so is left whole.
    const bool may_split = queries > 0 && queries <= params.planned_queries;
    const int parts = count_parts(may_split ? runs : 0, queries > 0, tile_keys);

    const int end_range = lanes_prefix_sum(parts);
    const int request = __popc(__ballot_sync(kAllLanes, end_range <= int(blockIdx.y)));
    const auto taken = [request](int32_t value) { return __shfl_sync(kAllLanes, value, request); };
    const int part = blockIdx.y - (end_range - parts);
    const float each = quick_divide(float(runs), float(parts));
    const auto cut = [&](int index) {
      return (begin & -kTileKeys) + kTileKeys * int32_t(rounded_product(each, index) + 0.5f);
    };
    return {request,
            taken(first_query),
            taken(keys - queries),
            request < kWarpSize ? taken(queries) * params.group.value() : 0,
            {taken(fk::max(cut(part), begin)),
             taken(part + 1 == parts ? keys : fk::min(cut(part + 1), keys))},
            taken(part),
            taken(parts)};
  }

 private:
  // The ranges that are left after one each are shared out, rounded down. That leaves some unused,
  // so larger shares are taken if they happen to fit.
  static FK_DEVICE int count_parts(int32_t runs, bool has_queries, int tile_keys) {
    const float share = quick_divide(float(runs), float(fk::max(lanes_total(runs), 1u)));
    const float requests = float(__popc(__ballot_sync(kAllLanes, has_queries)));
    const float most = float(runs) * (float(kTileKeys) / float(kTilesPerPart * tile_keys));
    const auto with = [&](float kept) {
      return has_queries + int(fminf(share * (float(gridDim.y) + 0.5f - kept * requests), most));
    };
    int parts = with(1);
#pragma unroll
    for (int quarters = 3; quarters > 0; --quarters) {
      const int more = with(0.25f * quarters);
      if (lanes_total(more) <= gridDim.y) parts = more;
    }
    return parts;
  }

  int32_t keys_, first_query_, end_query_;
};

}  // namespace fatattn::kernels::wave
