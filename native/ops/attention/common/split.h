// How the keys of a batch are divided among thread blocks, and where partial results go.
//
// Stream-K (Osama et al.): the requests' tiles are laid end to end, and every block takes an equal
// range. Here the lengths are read on the device, so skewed batches balance and a graph replays
// with any lengths. Split-KV (Flash-Decoding): each request is cut on its own, so its result does
// not depend on the rest of the batch. In both, the blocks for all of a request's rows and heads
// run side by side; gangs.h is for requests whose rows differ, or are too many for that.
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

  FK_HD bool exists() const { return uint32_t(part) < uint32_t(slots.count); }
};

// A request's place on the line that stream-K divides.
struct Span {
  int32_t begin, end;
};

// What range `index` takes of a span that stands for some tiles. The first `turnover` positions
// stand for turning to the span instead, unless a range begins with it. No range takes only a part
// that lies within `snap` of an end.
struct Cut {
  int32_t first_range, parts;
  int32_t first_tile, end_tile;

  FK_HD Cut(Span span, int32_t tiles, uint32_t range_size, int32_t index, int32_t turnover,
            int32_t snap) {
    if (span.begin % range_size) span.begin = fk::min(span.begin + turnover, span.end - 1);
    const int32_t middle = span.begin + (span.end - span.begin - 1) / 2;
    first_range = fk::min(span.begin + snap, middle) / range_size;
    const int32_t last_range = fk::max(span.end - 1 - snap, middle) / range_size;
    parts = last_range - first_range + 1;
    // Tiles are spread evenly over the rest. Rounding may move a cut, but alike for both sides.
    const float density = quick_divide(float(tiles), float(span.end - span.begin));
    const auto tile_at = [&](int32_t range) {
      const float position = float(range * int32_t(range_size) - span.begin);
      return fk::clamp(int32_t(rounded_product(position, density) + 0.5f), 0, tiles);
    };
    first_tile = index == first_range ? 0 : tile_at(index);
    end_tile = index == last_range ? tiles : tile_at(index + 1);
  }
};

struct KeySplit {
  bool is_stream_k;
  bool keeps_splits;     // stream-K shares out the `fair_parts` splits of each request, uncut
  bool is_one_wave;      // all parts are expected to run at once
  Divisor parts;         // stream-K ranges, or the most splits of one request
  Divisor min_tiles;     // no part is made smaller than this
  Divisor fair_parts;    // the ranges that a request gets in a batch of equal lengths
  int32_t segment_cost;  // the time to turn from one part to another, in tiles
  int32_t snap;          // see Cut
  int32_t spare_tiles;   // by which a request may pass `min_tiles` without a further split
  // Requests with other query counts are left to another kernel.
  int64_t min_queries, max_queries;
  int64_t planned_queries;  // that the grid and the slots are sized for

  // A slot has a record per query and head: the channels, a SoftmaxState, and 8 bytes that the
  // blocks of a request count their arrivals in.
  float* partials;
  int64_t slot_floats;
  int32_t record_floats;

  static FK_HD constexpr int floats_per_record(int value_dim) { return round_up(value_dim, 4) + 4; }
  // In the workspace, of whole sectors: L2 writes half of one only once it has read the rest.
  static constexpr int floats_per_slot_record(int value_dim) {
    return round_up(floats_per_record(value_dim), 8);
  }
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

  FK_HD int32_t split_count(const Tiles& tiles) const { return split_count(tiles.count, parts); }

  // False if the request has no such split.
  FK_HD bool split_kv_segment(const SplitRequest& request, const Tiles& tiles, int part,
                              Segment& out) const {
    const int32_t count = split_count(tiles);
    if (part >= count) return false;
    out = split_of(tiles, {request.index * parts.value(), count, 1}, part);
    return true;
  }

  // The positions that a request takes on the line: those of the parts it would have in a batch of
  // its equals. In such a batch, every request therefore starts where a range starts.
  FK_HD int32_t cost(int32_t tile_count) const {
    const int32_t count = split_count(tile_count, fair_parts);
    if (FK_RARELY(keeps_splits)) return tile_count + count * segment_cost;
    return count * fk::max(fair_parts.ceil_quotient(tile_count + segment_cost),
                           min_tiles.value() + segment_cost);
  }

  FK_HD int32_t range_size(int32_t total_cost) const {
    return fk::max(parts.ceil_quotient(total_cost), min_tiles.value() + segment_cost);
  }

  // The part of a request that lies in a range, which must overlap it. It may have none.
  FK_HD Segment stream_k_segment(Span span, const Tiles& tiles, int32_t size, int32_t index) const {
    const Cut cut(span, tiles.count, size, index, segment_cost, snap);
    return {tiles.between(cut.first_tile, cut.end_tile),
            {2 * cut.first_range, cut.parts, 2},
            index - cut.first_range};
  }

  // With `keeps_splits`, a range takes the splits whose middles lie in it. Gives how many those
  // are, and the one after the first `done` of them.
  //
  // A range has two sets of slots: one for the request that goes on past its end, and one that the
  // requests inside it use in turn.
  FK_HD int32_t kept_splits(const AttentionProblem& problem, const SplitRequest& request, Span span,
                            const Tiles& tiles, int32_t size, int32_t index, int32_t done,
                            Segment& out) const {
    const int32_t count = split_count(tiles.count, fair_parts);
    const uint32_t each = uint32_t(span.end - span.begin) / count, middle = span.begin + each / 2;
    const auto before = [&](int32_t range) {
      return fk::min<int32_t>(ceil_div(uint32_t(fk::max<int32_t>(range * size - middle, 0)), each),
                              count);
    };
    const int32_t first = before(index), own = before(index + 1) - first;
    const int32_t set = int32_t(problem.batch) <= 2 * parts.value()
                            ? request.index
                            : 2 * int32_t(middle / size) + (own < count);
    out = split_of(tiles, {set * fair_parts.value(), count, 1}, first + done);
    return own;
  }

 private:
  FK_HD int32_t split_count(int32_t tile_count, const Divisor& most) const {
    return fk::clamp(min_tiles.ceil_quotient(tile_count - spare_tiles), 1, most.value());
  }

  static FK_HD Segment split_of(const Tiles& tiles, Slots slots, int part) {
    const int32_t size = ceil_div(uint32_t(tiles.count), slots.count);
    return {tiles.between(part * size, (part + 1) * size), slots, part};
  }
};

}  // namespace fatattn
