// A validated attention problem, and the rules that every tier applies to it.
#pragma once

#include "common/views.h"

namespace fatattn {

constexpr int kMaxHeadDim = 576;
constexpr int kLatentDim = 512, kRopeDim = 64;  // of MLA, unless a call says otherwise

// Where lengths are held on a GPU, they may pass its size. It then adds nothing to those scores.
struct Mask {
  const char* data;
  int64_t request_stride;
  int64_t head_stride;
  int64_t query_stride;
  int64_t key_stride;
  int64_t queries, keys;  // that it covers; with no keys, no queries either
  Type type;

  FK_HD explicit operator bool() const { return type != Type::kNone; }

  // Whether its rows are contiguous, and start with 16-byte chunks.
  bool is_aligned() const {
    const auto bits =
        reinterpret_cast<uint64_t>(data) | request_stride | head_stride | query_stride;
    return bits % 16 == 0 && key_stride == element_bytes(type);
  }

  // Four bytes of entries that hide their keys, and of entries that change nothing.
  FK_HD uint32_t hiding_word() const {
    if (type == Type::kBool) return 0;
    return type == Type::kF16 ? 0xfc00fc00 : type == Type::kBf16 ? 0xff80ff80 : 0xff800000;
  }
  FK_HD uint32_t neutral_word() const { return type == Type::kBool ? 0x01010101 : 0; }

  // Null past the last.
  template <class Int>
  FK_HD const char* row(Int request, int head, Int query) const {
    return query < Int(queries) ? covered_row(request, head, query) : nullptr;
  }

  template <class Int>
  FK_HD const char* covered_row(Int request, int head, Int query) const {
    return data + offset_of(request, request_stride) + offset_of(head, head_stride) +
           offset_of(query, query_stride);
  }

  template <class Int>
  FK_HD float bias(const char* mask_row, Int key) const {
    return mask_row && key < Int(keys) ? covered_bias(mask_row, key) : 0;
  }

  template <class Int>
  FK_HD float covered_bias(const char* mask_row, Int key) const {
    const char* element = mask_row + offset_of(key, key_stride);
    if (type == Type::kBool) return load_as<uint8_t>(element) ? 0.0f : -kInfinity;
    return load_float(type, element);
  }
};

// Token counts are 64-bit in general. Kernels for which latency matters use 32 bits, and take only
// problems that `fits_32_bits`.
template <class Int>
struct KeyRange {
  Int begin, end;
};

// One sequence of the batch.
template <class Int>
struct Request {
  Int index;
  Int first_query, queries;
  Int first_key, keys;

  FK_HD Int position(Int query) const { return query + keys - queries; }
};

struct AttentionProblem {
  Rows q, k, v, out;
  Rows lse;  // null data: not wanted
  Indices cu_seqlens_q, cu_seqlens_k, kv_lens, page_table;
  Mask mask;
  HeadValues sinks, slopes, k_scale, v_scale;

  int64_t batch;
  int64_t max_queries, max_keys;  // what the arrays can hold of any one request
  // The caller's word for the longest request. Plans are made for these, but hold for any length.
  int64_t likely_queries, likely_keys;
  int64_t packed_queries, packed_keys;
  int64_t pages, page_size;
  int64_t window_left, window_right;  // an open side spans any request; causal is a right of zero
  int32_t heads, kv_heads, group;
  float scale, softcap, inverse_softcap;

  // MLA has one KV head, whose values are its keys' first channels. Its rope channels, if they are
  // given apart, add to the dot product.
  bool is_latent;
  bool zeroes_padding;
  bool lacks_room;  // the caller's workspace has no room for one, or for MLA's staging
  Rows q_rope, k_rope;

  FK_HD int rope_dim() const { return int(q_rope.layout.channels); }
  FK_HD int dim() const { return int(q.layout.channels); }
  FK_HD int value_dim() const { return int(v.layout.channels); }

  // Whether a call of attention is one of MLA, as llama.cpp makes them.
  bool has_latent_layout() const {
    return kv_heads == 1 && dim() == kLatentDim + kRopeDim && value_dim() == kLatentDim &&
           v.data == k.data && v.layout.format == k.layout.format &&
           v.outer_stride == k.outer_stride && v.token_stride == k.token_stride &&
           v.layout.channel_stride == k.layout.channel_stride;
  }

  FK_HD bool is_empty() const { return batch == 0 || max_queries == 0 || heads == 0; }

  bool fits_32_bits() const {
    return fk::max(fk::max(batch, page_size), fk::max(max_keys, max_queries)) < (1 << 28) &&
           pages <= INT32_MAX && max_queries * group < (1 << 30);
  }

  FK_HD bool has_varying_lengths() const { return kv_lens || cu_seqlens_q || cu_seqlens_k; }

  // Lengths are clamped, so that whatever the index arrays hold, no access leaves its array.
  template <class Load = PlainLoad, class Int>
  FK_HD Request<Int> request(Int index) const {
    Request<Int> found{index, 0, Int(max_queries), 0, Int(max_keys)};
    if (kv_lens) found.keys = kv_lens.bounded<Load>(index, found.keys);
    if (FK_RARELY(cu_seqlens_q)) {
      cu_seqlens_q.slice<Load>(index, Int(packed_queries), found.first_query, found.queries);
    }
    if (FK_RARELY(cu_seqlens_k)) {
      cu_seqlens_k.slice<Load>(index, Int(packed_keys), found.first_key, found.keys);
    }
    return found;
  }

  // The keys that any of the queries first..last may see, before the mask.
  template <class Int>
  FK_HD KeyRange<Int> visible(const Request<Int>& of, Int first, Int last) const {
    const Int begin = fk::max<Int>(of.position(first) - Int(window_left), 0);
    return {begin, fk::max(fk::min(of.position(last) + Int(window_right) + 1, of.keys), begin)};
  }

  FK_HD const char* cache_row(const Rows& cache, const Request<int64_t>& of, int64_t key,
                              int kv_head) const {
    if (!page_table) return cache.at(of.index, of.first_key + key, kv_head);
    const uint64_t page = page_table.at(key / page_size, of.index);
    return cache.at(int64_t(fk::min(page, uint64_t(pages - 1))), key % page_size, kv_head);
  }

  FK_HD bool adjusts_scores() const { return softcap != 0 || slopes.is_array(); }

  // Softcap, then ALiBi, for a key `distance` positions from its query.
  FK_HD float adjusted(float score, float slope, float distance) const {
    if (softcap != 0) score = softcap * tanhf(score * inverse_softcap);
    return score - slope * fabsf(distance);
  }
};

// Tensor cores round their sums toward zero, which loses 0.6% in a million keys. No accumulator
// takes more keys than this, over which the loss stays below a rounding of the result.
FK_HD constexpr int longest_sum(bool is_bf16) { return is_bf16 ? 1 << 17 : 1 << 15; }

// Everything that turns one query's scaled dot products into its scores.
template <class Int>
struct RowRules {
  KeyRange<Int> keys;
  Int position;
  float slope;
  const char* mask_row;

  RowRules() = default;
  FK_HD RowRules(const AttentionProblem& problem, const Request<Int>& request, Int query, int head,
                 float alibi_slope)
      : keys(problem.visible(request, query, query)),
        position(request.position(query)),
        slope(alibi_slope),
        mask_row(problem.mask.row(request.index, head, query)) {}

  FK_HD float apply(const AttentionProblem& problem, float score, Int key, bool with_mask) const {
    if (key < keys.begin || key >= keys.end) return -kInfinity;
    if (problem.adjusts_scores()) score = problem.adjusted(score, slope, float(position - key));
    return with_mask ? score + problem.mask.bias(mask_row, key) : score;
  }
};

// A softmax in progress: `sum` adds up exp(score - reference). The reference starts at the lowest
// finite float, not at -inf, so that a hidden score needs no special case.
struct alignas(8) SoftmaxState {
  float reference = kLowestFloat;
  float sum = 0;
};

// Where one row's result goes.
struct RowTarget {
  char* out;
  char* lse;
  float sink;

  RowTarget() = default;
  template <class Int>
  FK_HD RowTarget(const AttentionProblem& problem, const Request<Int>& request, Int query, int head,
                  float sink_logit)
      : out(problem.out.at(request.index, request.first_query + query, head)),
        lse(problem.lse.at(request.index, request.first_query + query, head)),
        sink(sink_logit) {}

  struct Finish {
    float factor;  // from the row's sums to its result
    float lse;
  };

  // The sink is counted here, once.
  FK_HD Finish finish(SoftmaxState state) const {
    const float top = fk::max(state.reference, sink);
    const float kept = quick_exp(state.reference - top);
    const float total = state.sum * kept + quick_exp(sink - top);
    return {total == 0 ? 0 : quick_divide(kept, total), top + quick_log(total)};
  }

  // Finishes the four channels from `first`. Channel 0 also writes the LSE.
  FK_HD void write(const AttentionProblem& problem, SoftmaxState state, int first,
                   const float (&sums)[4]) const {
    const auto [factor, log_total] = finish(state);
    if (first == 0 && problem.lse.data) store_as(lse, log_total);

    const RowLayout& layout = problem.out.layout;
    const float x[] = {sums[0] * factor, sums[1] * factor, sums[2] * factor, sums[3] * factor};
    if (!FK_RARELY(layout.format == Type::kF32 || layout.alignment < 8 ||
                   first + 4 > problem.value_dim())) {
      return store_as(out + 2 * first, Words<8>{{to_pair(layout.format, x[0], x[1]),
                                                 to_pair(layout.format, x[2], x[3])}});
    }
    FK_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (first + i >= problem.value_dim()) continue;
      store_float(layout.format, out + offset_of(first + i, layout.channel_stride), x[i]);
    }
  }
};

}  // namespace fatattn
