// Finds a block's work from lengths that only the device knows. See core/split.h for the scheme.
#pragma once

#include "core/split.h"
#include "device/grid.cuh"

namespace fatattn::kernels {

using namespace device;

struct Place {
  int32_t request;  // the batch size if there is none
  int32_t begin;    // of its span
  int32_t share_size;
};

// The first request that `is_behind(end_request, end_position, share_size)` does not pass over.
// The whole warp calls this: each round sums 32 runs of requests and descends into one of them.
template <class Load, class IsBehind>
FATATTN_DEVICE Place locate(const AttentionProblem& problem, const KeySplit& split,
                            IsBehind is_behind) {
  Place place{0, 0, 0};
  int32_t end = int32_t(problem.batch);
  do {
    const int32_t run = ceil_div(uint32_t(end - place.request), kWarpSize);
    const int32_t run_begin = place.request + lane_id() * run;
    const int32_t run_end = smaller(run_begin + run, end);
    int32_t cost = 0;
#pragma unroll 1
    for (int32_t i = 0; i < run; ++i) {
      const int32_t own = split.cost(problem, problem.request<Load>(smaller(run_begin + i, end - 1)));
      if (run_begin + i < end) cost += own;
    }
    if (problem.batch == 1) return {0, 0, split.share_size(uniform(cost))};
    const int32_t position = place.begin + lanes_prefix_sum(cost);
    if (place.share_size == 0) {
      place.share_size = split.share_size(__shfl_sync(kAllLanes, position, kWarpSize - 1));
    }
    const int behind =
        __popc(__ballot_sync(kAllLanes, is_behind(run_end, position, place.share_size)));
    if (behind == kWarpSize) return {int32_t(problem.batch), 0, place.share_size};
    place.begin = __shfl_sync(kAllLanes, position - cost, behind);
    place.request += behind * run;
    end = smaller(place.request + run, end);
  } while (end - place.request > 1);
  return place;
}

template <class Load>
FATATTN_DEVICE Place locate_share(const AttentionProblem& problem, const KeySplit& split,
                                  int share) {
  return locate<Load>(problem, split, [share](int32_t, int32_t position, int32_t size) {
    return position <= share * size;
  });
}

struct Work {
  SplitRequest request;
  KeyRange<int32_t> keys;  // of the whole request
  Segment segment;
};

// The segments of one share, or the single segment of one piece.
class WorkQueue {
 public:
  template <class Load>
  FATATTN_DEVICE void start(const AttentionProblem& problem, const KeySplit& split, int part) {
    part_ = split.parts.remainder(part);
    place_ = split.by_shares ? locate_share<Load>(problem, split, part)
                             : Place{split.parts.quotient(part), 0, 1};
  }

  template <class Load>
  FATATTN_DEVICE bool next(const AttentionProblem& problem, const KeySplit& split, Work& work) {
    const int32_t batch = int32_t(problem.batch);
#pragma unroll 1
    while (place_.request < batch && place_.begin < (part_ + 1) * place_.share_size) {
      work.request = problem.request<Load>(place_.request);
      place_.request = split.by_shares ? place_.request + 1 : batch;
      if (!split.serves(work.request)) continue;
      const Tiles tiles(problem, work.request);
      work.keys = tiles.keys;
      if (!split.by_shares) return split.piece(work.request, tiles, part_, work.segment);
      const Span span = split.span(place_.begin, tiles);
      place_.begin = span.end + split.request_cost;
      if (split.share(span, tiles, place_.share_size, part_, work.segment)) return true;
    }
    return false;
  }

 private:
  int part_;
  Place place_;
};

}  // namespace fatattn::kernels
