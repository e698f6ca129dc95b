// A validated select_keys call, and the rules that every tier applies to it.
#pragma once

#include "common/latent_pool.h"

namespace fatattn {

constexpr int kIndexDim = packed_format(Type::kDsIndex).channels;
constexpr int kMostIndexedKeys = 1 << 24;

// Scores as integers in the same order. None is zero, which can stand for no key.
FK_HD uint32_t rank_of(float score) {
  const uint32_t bits = score == 0 ? 0 : bit_cast<uint32_t>(score);
  return score != score ? 1 : bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000);
}

// Rows number all of a call's queries.
struct IndexerProblem {
  Rows q, weights, out;  // out's entries are its heads
  LatentPool pool;
  Divisor page_size;
  Indices cu_seqlens_q, page_table, lengths;
  bool has_length_per_query;
  int32_t batch, max_queries, likely_queries, rows;
  int32_t heads, top, max_keys;

  struct Sequence {
    int32_t request, first_token, first_row, queries;
  };

  bool is_empty() const { return rows == 0; }

  FK_HD Sequence sequence(int32_t request) const {
    Sequence found{request, 0, request * (cu_seqlens_q ? 0 : max_queries), max_queries};
    if (cu_seqlens_q) {
      cu_seqlens_q.slice<PlainLoad>(request, rows, found.first_token, found.queries);
      found.first_row = found.first_token;
    }
    return found;
  }

  // The keys that a query sees.
  FK_HD int32_t seen(const Sequence& of, int32_t query) const {
    const int64_t given = lengths.at(of.first_token + query, of.request);
    const int32_t keys = int32_t(fk::clamp<int64_t>(given, 0, max_keys));
    return has_length_per_query ? keys : fk::max(keys - of.queries + query + 1, 0);
  }

  struct Query {
    int32_t request, token, seen;
  };

  // A row of no sequence sees nothing.
  FK_HD Query query(int32_t row) const {
    const int32_t request =
        cu_seqlens_q ? sequence_of(cu_seqlens_q, batch, row, true) : uint32_t(row) / max_queries;
    if (request < 0) return {0, row, 0};
    const Sequence of = sequence(request);
    const int32_t index = row - of.first_row;
    const bool is_inside = index >= 0 && index < of.queries;
    return {request, of.first_token + index, is_inside ? seen(of, index) : 0};
  }

  FK_HD uint32_t page_entry(int32_t request, int32_t key) const {
    return page_table.low_word(page_size.quotient(key), request);
  }
  FK_HD uint32_t clamped(uint32_t page) const { return fk::min(page, uint32_t(pool.pages - 1)); }
  FK_HD LatentRow key_row(uint32_t page, int32_t key) const {
    return pool.row(clamped(page), uint32_t(page_size.remainder(key)));
  }

  FK_HD int32_t slot_of(const Query& of, int32_t key) const {
    return clamped(page_entry(of.request, key)) * page_size.value() + page_size.remainder(key);
  }
  FK_HD void write(const Query& of, int32_t index, int32_t slot) const {
    store_as(out.at(of.request, of.token, index), slot);
  }
};

}  // namespace fatattn
