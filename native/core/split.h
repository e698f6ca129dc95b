// How the keys of a batch are divided among thread blocks, and where partial results go.
//
// Shares: the requests' tiles are laid end to end and every block takes an equal run. The grid
// does not depend on the lengths, so skewed batches balance and a graph replays with any lengths.
// Pieces: each request is cut on its own, so its result does not depend on the rest of the batch.
#pragma once

#include "core/attention.h"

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
    return {keys.begin + first_tile * kTileKeys, smaller(keys.begin + end_tile * kTileKeys, keys.end)};
  }
};

// One part of one request. It may hold no keys.
struct Segment {
  KeyRange<int32_t> keys;
  int32_t slot;  // for its partial result; negative if this is the whole request
};

// Where a cut request's partial results are.
struct Slots {
  int32_t first;
  int32_t count;
  int32_t step;  // 1 for pieces, 2 for shares

  // A share owns slot 2s for a request that it continues, and 2s + 1 for one that it begins.
  FATATTN_HD int32_t operator[](int part) const {
    return first + part * step + (step == 2 && part == 0);
  }
};

// A request's place on the line that shares divide. Even an empty request has one position.
struct Span {
  int32_t begin, end;
};

struct KeySplit {
  bool by_shares;
  Divisor parts;         // the number of shares, or the most pieces in one request
  Divisor min_tiles;     // no share or piece is made smaller than this
  int32_t request_cost;  // positions after each request, standing for its set-up time
  // Requests with other query counts are left to another kernel.
  int64_t min_queries, max_queries;

  // A partial result is a record per query and head: the channels, then a SoftmaxState.
  float* partials;
  int64_t slot_floats;
  int32_t record_floats;

  static FATATTN_HD constexpr int floats_per_record(int value_dim) {
    return round_up(value_dim, 4) + 4;
  }

  template <class Int>
  FATATTN_HD bool serves(const Request<Int>& request) const {
    return request.queries >= Int(min_queries) && request.queries <= Int(max_queries);
  }

  FATATTN_HD float* record(const AttentionProblem& problem, int32_t slot, int32_t query,
                           int head) const {
    return partials + offset_of(slot, slot_floats) +
           offset_of(query * problem.heads + head, uint32_t(record_floats));
  }

  FATATTN_HD int state_offset() const { return record_floats - 4; }

  FATATTN_HD Slots piece_slots(const SplitRequest& request, const Tiles& tiles) const {
    return {request.index * parts.value(),
            clamped(min_tiles.ceil_quotient(tiles.count), 1, parts.value()), 1};
  }

  // False if the request has no such piece.
  FATATTN_HD bool piece(const SplitRequest& request, const Tiles& tiles, int part,
                        Segment& out) const {
    const Slots slots = piece_slots(request, tiles);
    if (part >= slots.count) return false;
    const int32_t size = ceil_div(uint32_t(tiles.count), slots.count);
    out = {tiles.between(part * size, (part + 1) * size), slots.count == 1 ? -1 : slots[part]};
    return true;
  }

  FATATTN_HD Span span(int32_t begin, const Tiles& tiles) const {
    return {begin, begin + larger(tiles.count, 1)};
  }

  // Positions that a request takes on the line.
  FATATTN_HD int32_t cost(const AttentionProblem& problem, const SplitRequest& request) const {
    return serves(request) ? span(request_cost, Tiles(problem, request)).end : 0;
  }

  FATATTN_HD int32_t share_size(int32_t total_cost) const {
    return larger(parts.ceil_quotient(larger(total_cost - request_cost, 0)), min_tiles.value());
  }

  FATATTN_HD Slots share_slots(Span request, int32_t size) const {
    const int32_t first = uint32_t(request.begin) / size, last = uint32_t(request.end - 1) / size;
    return {2 * first, last - first + 1, 2};
  }

  // False if the share holds none of the request.
  FATATTN_HD bool share(Span request, const Tiles& tiles, int32_t size, int part,
                        Segment& out) const {
    const int32_t begin = larger(part * size, request.begin);
    const int32_t end = smaller((part + 1) * size, request.end);
    if (begin >= end) return false;
    const bool begins = begin == request.begin;
    out = {tiles.between(begin - request.begin, end - request.begin),
           begins && end == request.end ? -1 : 2 * part + begins};
    return true;
  }
};

}  // namespace fatattn
