// Finds a block's work from lengths that only the device knows. See split.h for the scheme.
#pragma once

#include "fatkernels/ptx/grid.cuh"
#include "ops/attention/common/split.h"

namespace fatattn::kernels {

using namespace fk::ptx;

struct Work {
  SplitRequest request;
  KeyRange<int32_t> keys;  // of the whole request
  Segment segment;
  int32_t first_query, end_query;  // all of them, unless the request is overlong
  // A long segment may come as several runs of keys, whose results are carried from one to the
  // next.
  bool follows_run, precedes_run;

  // The rows that a block takes, if `own_first` is its first in any request that is not overlong.
  struct RowRange {
    int first, count;
  };
  FK_DEVICE RowRange rows(int group, int own_first, int most) const {
    const int first = first_query * group + own_first;
    return {first, fk::clamp(end_query * group - first, 0, most)};
  }
};

// The block copies the batch's requests to shared memory. True if any of this thread's changed.
// The last warps go first, since the first have queries to fetch.
template <class Load>
FK_DEVICE bool update_cached_requests(const AttentionProblem& problem,
                                      SplitRequest* cached_requests) {
  const int32_t batch = int32_t(problem.batch);
  bool has_changed = false;
#pragma unroll 1
  for (int32_t first = (warp_count() - 1 - warp_id()) * kWarpSize; first < batch;
       first += blockDim.x) {
    const int32_t index = first + lane_id();
    if (index >= batch) continue;
    const SplitRequest now = problem.request<Load>(index), was = cached_requests[index];
    cached_requests[index] = now;
    has_changed |= (now.keys != was.keys) | (now.queries != was.queries) |
                   (now.first_key != was.first_key) | (now.first_query != was.first_query);
  }
  return has_changed;
}

// The segments of one stream-K range, or the single segment of one split. A whole warp calls its
// methods. `requests(index)` gives a SplitRequest.
class TileScheduler {
 public:
  template <class Requests>
  FK_DEVICE void start(const AttentionProblem& problem, const KeySplit& split, int part,
                       Requests requests) {
    part_ = split.parts.remainder(part);
    request_ = split.parts.quotient(part);  // zero for stream-K
    begin_ = repeats_ = done_splits_ = 0;
    range_size_ = 1;
    if (split.is_stream_k) locate(problem, split, requests);
  }

  FK_DEVICE int32_t range_size() const { return range_size_; }

  FK_DEVICE bool has_more(const AttentionProblem& problem) const {
    return request_ < int32_t(problem.batch) && begin_ < (part_ + 1) * range_size_;
  }

  // False if the next request has nothing for this block.
  template <class Requests>
  FK_DEVICE bool take(const AttentionProblem& problem, const KeySplit& split, Requests requests,
                      Work& work, int32_t run_keys = INT32_MAX) {
    const int32_t begin = begin_, done_splits = done_splits_;
    if (!take_segment(problem, split, requests, work)) return false;
    work.first_query = 0;
    work.end_query = work.request.queries;
    work.follows_run = work.precedes_run = false;
    if (FK_RARELY(split.is_overlong(work.request) || length(work.segment) > run_keys) &&
        narrow(split, run_keys, work)) {
      request_ = work.request.index;
      begin_ = begin;
      done_splits_ = done_splits;
    }
    return true;
  }

 private:
  static FK_DEVICE int32_t length(const Segment& segment) {
    return segment.keys.end - segment.keys.begin;
  }

  template <class Requests>
  FK_DEVICE bool take_segment(const AttentionProblem& problem, const KeySplit& split,
                              Requests requests, Work& work) {
    work.request = requests(request_);
    request_ = split.is_stream_k ? request_ + 1 : int32_t(problem.batch);
    if (!split.serves(work.request)) return false;
    const Tiles tiles(problem, work.request);
    work.keys = tiles.keys;
    if (!split.is_stream_k) return split.split_kv_segment(work.request, tiles, part_, work.segment);
    const Span span{begin_, begin_ + split.cost(tiles.count)};
    begin_ = span.end;
    if (FK_RARELY(split.keeps_splits)) return take_split(problem, split, span, tiles, work);
    work.segment = split.stream_k_segment(span, tiles, range_size_, part_);
    return work.segment.exists();
  }

  FK_DEVICE bool take_split(const AttentionProblem& problem, const KeySplit& split, Span span,
                            const Tiles& tiles, Work& work) {
    const int32_t own = split.kept_splits(problem, work.request, span, tiles, range_size_, part_,
                                          done_splits_, work.segment);
    if (++done_splits_ < own) {
      request_ = work.request.index;
      begin_ = span.begin;
    } else {
      done_splits_ = 0;
    }
    return own > 0;
  }

  // Keeps one run of keys, for as many queries as were planned. The parts of an overlong request
  // share out its queries instead of its keys. True if the segment must be taken again.
  FK_DEVICE bool narrow(const KeySplit& split, int32_t run_keys, Work& work) {
    Segment& segment = work.segment;
    const int32_t planned = int32_t(split.planned_queries), queries = work.request.queries;
    int64_t first = 0, step = queries;
    if (split.is_overlong(work.request)) {
      first = int64_t{planned} * segment.part;
      step = int64_t{planned} * segment.slots.count;
      segment = {work.keys, {0, 1, 1}, 0};
    }
    const uint32_t runs = uint32_t(fk::max(length(segment) - 1, 0)) / run_keys + 1;
    const uint32_t round = repeats_ / runs, run = repeats_ - round * runs;
    first += round * step;
    work.first_query = int32_t(fk::min<int64_t>(first, queries));
    work.end_query = fk::min(work.first_query + planned, queries);
    work.follows_run = run > 0;
    work.precedes_run = run + 1 < runs;
    segment.keys.begin += run * run_keys;
    if (work.precedes_run) segment.keys.end = segment.keys.begin + run_keys;
    repeats_ = work.precedes_run || first + step < queries ? repeats_ + 1 : 0;
    return repeats_ > 0;
  }

  // Finds the request in which the range starts. Each round sums 32 runs of requests, and descends
  // into one of them.
  template <class Requests>
  FK_DEVICE void locate(const AttentionProblem& problem, const KeySplit& split, Requests requests) {
    int32_t end = int32_t(problem.batch);
    bool is_top = true;
#pragma unroll 1
    do {
      const int32_t run = ceil_div(uint32_t(end - request_), kWarpSize);
      const int32_t first = request_ + lane_id() * run;
      int32_t cost = 0;
#pragma unroll 1
      for (int32_t i = 0; i < run; ++i) {
        const SplitRequest request = requests(fk::min(first + i, end - 1));
        if (first + i < end && split.serves(request))
          cost += split.cost(Tiles(problem, request).count);
      }
      if (problem.batch == 1) {
        range_size_ = split.range_size(uniform(cost));
        return;
      }
      const int32_t position = begin_ + lanes_prefix_sum(cost);
      if (is_top) range_size_ = split.range_size(__shfl_sync(kAllLanes, position, kWarpSize - 1));
      is_top = false;
      const int behind = __popc(__ballot_sync(kAllLanes, position <= part_ * range_size_));
      begin_ = __shfl_sync(kAllLanes, position - cost, behind);
      request_ += behind * run;  // past the batch, if the range is past the line's end
      end = fk::min(request_ + run, end);
    } while (end - request_ > 1);
  }

  int32_t part_;
  int32_t request_, begin_;  // the next request, and where its span begins
  int32_t range_size_;
  int32_t done_splits_;  // of the next request
  uint32_t repeats_;     // how often the next segment has been taken already
};

}  // namespace fatattn::kernels
