// An mla call whose keys are gathered one by one: from lists, or from an fp8 cache.
#pragma once

#include "common/latent_pool.h"
#include "ops/attention/padding.h"

namespace fatattn {

// A cache, and each query's list of its slots, or else any page table.
struct KeySource {
  LatentPool pool;
  Divisor page_size;  // an unpaged cache without lists is one endless page for each request
  uint32_t slots;
  int32_t top;
  const char* entries;
  int64_t request_stride, token_stride, entry_stride;
  Indices lengths;  // by [request, token]

  FK_HD int32_t length(int32_t request, int32_t token) const {
    return FK_RARELY(lengths) ? int32_t(fk::clamp<int64_t>(lengths.at(token, request), 0, top))
                              : top;
  }
};

// Some rows of a request, and a range of their keys. Row r is query r / H and head r % H.
struct GatherPart {
  int32_t request;
  int32_t token;  // of query 0
  int32_t first_row, rows;
  int32_t begin, end;
  // With lists, the second starts at this key. Without, query i sees the keys before edge + i.
  int32_t edge;
  int32_t first_gang, parts;  // that share the keys of these rows
};

// In the base, k and v only stand in for the cache's shape, and k_scale is the cache's scale.
struct GatherProblem : AttentionProblem {
  KeySource sources[2];
  Rows max_scores, keys_lse;  // null data: not wanted
  Divisor row_heads, request_queries;
  bool has_lists, has_statistics, has_max_scores;

  FK_HD const LatentPool& pool() const { return sources[0].pool; }
  FK_HD int32_t tokens() const {
    return int32_t(cu_seqlens_q ? packed_queries : batch * max_queries);
  }
  FK_HD int32_t most_keys() const {
    return has_lists ? sources[0].top + sources[1].top : int32_t(max_keys);
  }
  bool is_empty() const { return tokens() == 0 || heads == 0; }

  // All keys of one query, by its number among all of the call's. It has no rows if it belongs to
  // no sequence.
  FK_HD GatherPart listed_part(int32_t query) const {
    GatherPart part{0, query, 0, heads, 0, 0, 0, 0, 1};
    if (FK_RARELY(cu_seqlens_q)) {
      const bool needs_request = sources[0].lengths.row_stride || sources[1].lengths.row_stride;
      part.request = sequence_of(cu_seqlens_q, int32_t(batch), query, needs_request);
      if (part.request < 0) part.rows = 0;
    } else {
      part.request = request_queries.quotient(query);
      part.token -= part.request * int32_t(max_queries);
    }
    if (part.rows == 0) return part;
    part.edge = sources[0].length(part.request, part.token);
    part.end = part.edge + sources[1].length(part.request, part.token);
    return part;
  }

  // As in the base, in less code.
  FK_HD Request<int32_t> dense_request(int32_t index) const {
    Request<int32_t> found{index, 0, int32_t(max_queries), 0, int32_t(max_keys)};
    if (kv_lens) found.keys = kv_lens.bounded<PlainLoad>(index, found.keys);
    if (FK_RARELY(cu_seqlens_q))
      cu_seqlens_q.slice<PlainLoad>(index, found.queries, found.first_query, found.queries);
    return found;
  }

  // All rows of a request, with no keys yet.
  FK_HD GatherPart dense_part(const Request<int32_t>& of) const {
    const int32_t edge = of.position(0) + int32_t(window_right) + 1;
    return {of.index, of.first_query, 0, of.queries * heads, 0, 0, edge, 0, 1};
  }

  FK_HD int32_t query_of(const GatherPart& part, int row) const {
    return row_heads.quotient(part.first_row + row);
  }
  FK_HD int head_of(const GatherPart& part, int row) const {
    return row_heads.remainder(part.first_row + row);
  }
  FK_HD char* row_in(const Rows& array, const GatherPart& part, int row) const {
    return array.at(part.request, part.token + query_of(part, row), head_of(part, row));
  }

  // Of the keys that a row may see. It can pass the part's end.
  FK_HD int32_t end_for(const GatherPart& part, int row) const {
    return has_lists ? part.end : part.edge + query_of(part, row);
  }

  FK_HD float query_value(const GatherPart& part, int row, int channel) const {
    const Rows& array = channel < dim() ? q : q_rope;
    return array.read(row_in(array, part, row), channel < dim() ? channel : channel - dim());
  }

  // A key's slot or page. It takes one load and no branch, so that kernels can ask for it early.
  template <bool kMayBeExtra = true>
  FK_HD int32_t entry_of(const GatherPart& part, int32_t key) const {
    const bool is_extra = kMayBeExtra && has_lists && key >= part.edge;
    const KeySource& source = sources[is_extra];
    const int32_t index =
        has_lists ? key - (is_extra ? part.edge : 0) : source.page_size.quotient(key);
    const int64_t offset = offset_of(part.request, source.request_stride) +
                           offset_of(part.token, source.token_stride) +
                           offset_of(index, source.entry_stride);
    return load_word_if(key < part.end && source.entries, source.entries, offset);
  }

  struct Place {
    LatentRow row;
    bool is_real, is_extra;
  };

  template <bool kMayBeExtra = true>
  FK_HD Place place_of(const GatherPart& part, int32_t key, int32_t entry) const {
    const bool is_extra = kMayBeExtra && has_lists && key >= part.edge;
    const KeySource& source = sources[is_extra];
    const bool is_real = key < part.end && (!has_lists || uint32_t(entry) < source.slots);
    const int32_t number = !is_real ? 0 : has_lists ? entry : key;
    const int32_t quotient = source.page_size.quotient(number);
    const uint32_t own_page =
        source.entries ? fk::min(uint32_t(entry), uint32_t(source.pool.pages - 1)) : part.request;
    const uint32_t token = number - quotient * source.page_size.value();
    return {source.pool.row(has_lists ? quotient : own_page, token), is_real, is_extra};
  }

  FK_HD float key_value(const Place& place, int channel) const {
    return place.is_real ? sources[place.is_extra].pool.value(place.row, channel) : 0;
  }

  // An infinite sink leaves zeros.
  FK_HD RowTarget target(const GatherPart& part, int row) const {
    const int head = head_of(part, row);
    return {*this, Request<int32_t>{part.request, part.token, 0, 0, 0}, query_of(part, row), head,
            saturated_sink(sinks.at(head))};
  }

  // With max_scores, the state's reference must be the greatest score.
  FK_HD void write_statistics(const GatherPart& part, int row, SoftmaxState state) const {
    if (max_scores.data)
      store_as(row_in(max_scores, part, row), state.sum == 0 ? -kInfinity : state.reference);
    if (keys_lse.data)
      store_as(row_in(keys_lse, part, row), state.reference + quick_log(state.sum));
  }

 private:
  static FK_HD float saturated_sink(float sink) { return fk::min(sink, -kLowestFloat); }
};

}  // namespace fatattn
