// A validated problem of the gated delta rule, and the rules that every tier applies to it.
#pragma once

#include "common/views.h"

namespace fatattn {

constexpr int kMaxKdaDim = 256;
constexpr float kNormEpsilon = 1e-6f;

// How g becomes a log-decay.
enum class Gate : int32_t { kAsGiven, kSoftplus, kSigmoid };

template <class Int>
struct Sequence {
  Int outer;  // its index on the arrays' first axis
  Int first, tokens;
  int64_t slot;  // of its state; negative for padding

  FK_HD bool is_padding() const { return slot < 0; }
};

FK_HD float sigmoid(float x) { return 1 / (1 + expf(-x)); }

struct KdaProblem {
  Rows q, k, v, beta, out;
  Rows g, dt_bias;                  // a scalar gate has a channel stride of zero
  Rows initial_state, final_state;  // by [slot, value channel, head]
  HeadValues a_log;
  Indices cu_seqlens, state_indices;

  int64_t batch;
  int64_t max_tokens;     // that the arrays can hold of any one sequence
  int64_t likely_tokens;  // the caller's word for the longest; plans hold for any length
  int64_t total_tokens;
  int64_t slots;
  int32_t heads;  // value heads
  int32_t group;  // value heads per key head
  float scale, lower_bound;
  Gate gate;
  bool has_scalar_gate, has_beta_logits, normalizes;
  bool zeroes_padding;
  bool knows_longest;  // likely_tokens is from the shape or the caller, and not just the total

  FK_HD int dim() const { return int(q.layout.channels); }
  FK_HD int value_dim() const { return int(v.layout.channels); }

  // With no tokens there may still be states to copy.
  bool is_empty() const { return sequences() == 0; }

  // The tokens before the first sequence and after the last may count as two more, of padding.
  FK_HD int64_t sequences() const { return batch + 2 * zeroes_padding; }

  // Whatever the index arrays hold, no access leaves its array.
  template <class Int>
  FK_HD Sequence<Int> sequence(Int index) const {
    if (FK_RARELY(zeroes_padding && index >= batch)) {
      const Int total = Int(total_tokens);
      const Int edge = cu_seqlens.bounded<PlainLoad>(index == batch ? index : 0, total);
      return {0, index == batch ? edge : 0, index == batch ? total - edge : edge, -1};
    }
    Sequence<Int> found{cu_seqlens ? 0 : index, 0, Int(max_tokens), index};
    if (cu_seqlens) {
      cu_seqlens.slice<PlainLoad>(index, Int(total_tokens), found.first, found.tokens);
    }
    if (state_indices) found.slot = state_indices.at(index);
    if (found.slot >= slots) found.slot = -1;
    return found;
  }

  FK_HD float gate_rate(int head) const { return expf(a_log.at(head)); }

  FK_HD float gate_bias(int head, int channel) const {
    return dt_bias ? dt_bias.read(dt_bias.at(0, 0, head), channel) : 0;
  }

  FK_HD float log_decay(float biased_gate, float rate) const {
    if (gate == Gate::kAsGiven) return biased_gate;
    if (gate == Gate::kSigmoid) return lower_bound * sigmoid(rate * biased_gate);
    return -rate * (fk::max(biased_gate, 0.0f) + log1pf(expf(-fabsf(biased_gate))));
  }

  FK_HD float write_strength(float given_beta) const {
    return has_beta_logits ? sigmoid(given_beta) : given_beta;
  }

  // What q or k is multiplied by, given the sum of its squares.
  FK_HD float normalizer(float squares) const {
    return normalizes ? 1 / sqrtf(squares + kNormEpsilon) : 1;
  }
};

}  // namespace fatattn
