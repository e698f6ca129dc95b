// How the keys of a batch are divided among thread blocks, and where partial results go.
//
// Shares: the requests' tiles are laid end to end and every block takes an equal run. The grid
// does not depend on the lengths, so skewed batches balance and a graph replays with any lengths.
// Pieces: each request is cut on its own, so its result does not depend on the rest of the batch.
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

  FATATTN_HD Tiles(const AttentionProblem& problem, const SplitRequest& request)
      : keys(problem.visible(request, 0, request.queries - 1)),
        count(int32_t(ceil_div(uint32_t(keys.end - keys.begin), kTileKeys))) {}

  FATATTN_HD KeyRange<int32_t> between(int32_t first_tile, int32_t end_tile) const {
    return {keys.begin + first_tile * kTileKeys,
            smaller(keys.begin + end_tile * kTileKeys, keys.end)};
  }
};

// Where the partial results of a request are.
struct Slots {
  int32_t first;
  int32_t count;  // of parts; one means that the request is whole, and uses no slot
  int32_t step;   // 1 for pieces, 2 for shares

  // A share owns slot 2s for a request that it continues, and 2s + 1 for one that it begins.
  FATATTN_HD int32_t operator[](int part) const { return first + larger(part * step, step - 1); }
};

// One part of one request. It may hold no keys.
struct Segment {
  KeyRange<int32_t> keys;
  Slots slots;
  int32_t part;
};

// A request's place on the line that shares divide.
struct Span {
  int32_t begin, end;
};

struct KeySplit {
  bool by_shares;
  bool is_one_wave;      // all blocks are expected to run at once
  Divisor parts;         // the number of shares, or the most pieces in one request
  Divisor min_tiles;     // no part is made smaller than this
  Divisor fair_parts;    // the shares that a request gets in a batch of equal lengths
  int32_t segment_cost;  // the time to start and finish a part, in tiles
  // Requests with other query counts are left to another kernel.
  int64_t min_queries, max_queries;
  int64_t planned_queries;  // that the grid and the slots are sized for

  // A slot has a record per query and head: the channels, a SoftmaxState, and 8 bytes that the
  // blocks of a request use to meet.
  float* partials;
  int64_t slot_floats;
  int32_t record_floats;

  static FATATTN_HD constexpr int floats_per_record(int value_dim) {
    return round_up(value_dim, 4) + 4;
  }
  FATATTN_HD int state_offset() const { return record_floats - 4; }
  FATATTN_HD int meeting_offset() const { return record_floats - 2; }

  // In slot zero.
  FATATTN_HD float* record(const AttentionProblem& problem, int32_t query, int head) const {
    return partials + offset_of(query * problem.heads + head, uint32_t(record_floats));
  }
  FATATTN_HD float* in_slot(float* first_record, int32_t slot) const {
    return first_record + offset_of(slot, slot_floats);
  }

  template <class Int>
  FATATTN_HD bool serves(const Request<Int>& request) const {
    return request.queries >= Int(min_queries) && request.queries <= Int(max_queries);
  }

  // No slot has room for such a request, so its keys are never split.
  template <class Int>
  FATATTN_HD bool is_overlong(const Request<Int>& request) const {
    return request.queries > Int(planned_queries);
  }

  FATATTN_HD int32_t piece_count(const Tiles& tiles) const {
    return clamped(min_tiles.ceil_quotient(tiles.count), 1, parts.value());
  }

  // False if the request has no such piece.
  FATATTN_HD bool piece(const SplitRequest& request, const Tiles& tiles, int part,
                        Segment& out) const {
    const int32_t count = piece_count(tiles);
    if (part >= count) return false;
    const int32_t size = ceil_div(uint32_t(tiles.count), count);
    out = {tiles.between(part * size, (part + 1) * size),
           {request.index * parts.value(), count, 1},
           part};
    return true;
  }

  // The positions that a request takes on the line: those of the parts it would have in a batch of
  // its equals. In such a batch, every request therefore starts where a share starts.
  FATATTN_HD int32_t cost(int32_t tile_count) const {
    const int32_t count = clamped(min_tiles.ceil_quotient(tile_count), 1, fair_parts.value());
    return count * (larger(fair_parts.ceil_quotient(tile_count), min_tiles.value()) + segment_cost);
  }

  FATATTN_HD int32_t share_size(int32_t total_cost) const {
    return larger(parts.ceil_quotient(total_cost), min_tiles.value() + segment_cost);
  }

  // The part of a request that lies in a share, which must overlap it.
  FATATTN_HD Segment share(Span span, const Tiles& tiles, int32_t size, int32_t index) const {
    const int32_t first = uint32_t(span.begin) / size, last = uint32_t(span.end - 1) / size;
    // Tiles are spread evenly over the span. Rounding may move a cut, but alike for both sides.
    const float density = float(tiles.count) / float(span.end - span.begin);
    const auto tile_at = [&](int32_t position) {
      const int32_t tile = int32_t(rounded_product(float(position - span.begin), density) + 0.5f);
      return position >= span.end ? tiles.count : clamped(tile, 0, tiles.count);
    };
    return {tiles.between(tile_at(index * size), tile_at((index + 1) * size)),
            {2 * first, last - first + 1, 2},
            index - first};
  }
};

}  // namespace fatattn
