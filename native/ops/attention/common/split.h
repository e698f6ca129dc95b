// How the keys of a batch are divided among thread blocks, and where partial results go.
//
// Stream-K (Osama et al.): the requests' tiles are laid end to end, and every block takes an equal
// range. Here the lengths are read on the device, so skewed batches balance and a graph replays
// with any lengths. Split-KV (Flash-Decoding): each request is cut on its own, so its result does
// not depend on the rest of the batch.
#pragma once

#include "ops/attention/problem.h"

namespace fatattn {

constexpr int kTileKeys = 16;

// Only problems that fit 32 bits are split.
using SplitRequest = Request<int32_t>;

// A request's keys, as tiles that start at the first key any of its queries can see.
struct Tiles {
  KeyRange<int32_t> keys;
  int32_t count;

  FK_HD Tiles(const AttentionProblem& problem, const SplitRequest& request)
      : keys(problem.visible(request, 0, request.queries - 1)),
        count(int32_t(ceil_div(uint32_t(keys.end - keys.begin), kTileKeys))) {}

  FK_HD KeyRange<int32_t> between(int32_t first_tile, int32_t end_tile) const {
    return {keys.begin + first_tile * kTileKeys,
            fk::min(keys.begin + end_tile * kTileKeys, keys.end)};
  }
};

// Where the partial results of a request are.
struct Slots {
  int32_t first;
  int32_t count;  // of parts; one means that the request is whole, and uses no slot
  int32_t step;   // 1 for split-KV, 2 for stream-K

  // A range owns slot 2s for a request that it continues, and 2s + 1 for one that it begins.
  FK_HD int32_t operator[](int part) const { return first + fk::max(part * step, step - 1); }
};

// One part of one request. It may hold no keys.
struct Segment {
  KeyRange<int32_t> keys;
  Slots slots;
  int32_t part;
};

// A request's place on the line that stream-K divides.
struct Span {
  int32_t begin, end;
};

struct KeySplit {
  bool is_stream_k;
  bool is_one_wave;      // all blocks are expected to run at once
  Divisor parts;         // stream-K ranges, or the most splits of one request
  Divisor min_tiles;     // no part is made smaller than this
  Divisor fair_parts;    // the ranges that a request gets in a batch of equal lengths
  int32_t segment_cost;  // the time to start and finish a part, in tiles
  // Requests with other query counts are left to another kernel.
  int64_t min_queries, max_queries;
  int64_t planned_queries;  // that the grid and the slots are sized for

  // A slot has a record per query and head: the channels, a SoftmaxState, and 8 bytes that the
  // blocks of a request count their arrivals in.
  float* partials;
  int64_t slot_floats;
  int32_t record_floats;

  static FK_HD constexpr int floats_per_record(int value_dim) { return round_up(value_dim, 4) + 4; }
  FK_HD int state_offset() const { return record_floats - 4; }
  FK_HD int counter_offset() const { return record_floats - 2; }

  // In slot zero.
  FK_HD float* record(const AttentionProblem& problem, int32_t query, int head) const {
    return partials + offset_of(query * problem.heads + head, uint32_t(record_floats));
  }
  FK_HD float* in_slot(float* first_record, int32_t slot) const {
    return first_record + offset_of(slot, slot_floats);
  }

  template <class Int>
  FK_HD bool serves(const Request<Int>& request) const {
    return request.queries >= Int(min_queries) && request.queries <= Int(max_queries);
  }

  // No slot has room for such a request, so its keys are never split.
  template <class Int>
  FK_HD bool is_overlong(const Request<Int>& request) const {
    return request.queries > Int(planned_queries);
  }

  FK_HD int32_t split_count(const Tiles& tiles) const {
    return fk::clamp(min_tiles.ceil_quotient(tiles.count), 1, parts.value());
  }

  // False if the request has no such split.
  FK_HD bool split_kv_segment(const SplitRequest& request, const Tiles& tiles, int part,
                              Segment& out) const {
    const int32_t count = split_count(tiles);
    if (part >= count) return false;
    const int32_t size = ceil_div(uint32_t(tiles.count), count);
    out = {tiles.between(part * size, (part + 1) * size),
           {request.index * parts.value(), count, 1},
           part};
    return true;
  }

  // The positions that a request takes on the line: those of the parts it would have in a batch of
  // its equals. In such a batch, every request therefore starts where a range starts.
  FK_HD int32_t cost(int32_t tile_count) const {
    const int32_t count = fk::clamp(min_tiles.ceil_quotient(tile_count), 1, fair_parts.value());
    return count *
           (fk::max(fair_parts.ceil_quotient(tile_count), min_tiles.value()) + segment_cost);
  }

  FK_HD int32_t range_size(int32_t total_cost) const {
    return fk::max(parts.ceil_quotient(total_cost), min_tiles.value() + segment_cost);
  }

  // The part of a request that lies in a range, which must overlap it.
  FK_HD Segment stream_k_segment(Span span, const Tiles& tiles, int32_t size, int32_t index) const {
    const int32_t first = uint32_t(span.begin) / size, last = uint32_t(span.end - 1) / size;
    // Tiles are spread evenly over the span. Rounding may move a cut, but alike for both sides.
    const float density = float(tiles.count) / float(span.end - span.begin);
    const auto tile_at = [&](int32_t position) {
      const int32_t tile = int32_t(rounded_product(float(position - span.begin), density) + 0.5f);
      return position >= span.end ? tiles.count : fk::clamp(tile, 0, tiles.count);
    };
    return {tiles.between(tile_at(index * size), tile_at((index + 1) * size)),
            {2 * first, last - first + 1, 2},
            index - first};
  }
};

}  // namespace fatattn
