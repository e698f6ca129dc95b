// A validated problem of the gated delta rule, and the rules that every tier applies to it.
#pragma once

#include "ops/kda/sequences.h"

namespace fatattn {

constexpr int kMaxKdaDim = 256;
constexpr float kNormEpsilon = 1e-6f;

// How g becomes a log-decay.
enum class Gate : int32_t { kAsGiven, kSoftplus, kSigmoid };

FK_HD float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// What is done to a token's inputs.
struct DeltaRule {
  float scale, lower_bound;
  Gate gate;
  bool has_beta_logits, normalizes;
};

struct KdaProblem : Sequences, DeltaRule {
  Rows q, k, v, beta, out;
  Rows g, dt_bias;                  // a scalar gate has a channel stride of zero
  Rows initial_state, final_state;  // by [slot, value channel, head]
  HeadValues a_log;

  int64_t likely_tokens;  // the caller's word for the longest; plans hold for any length
  int32_t heads;          // value heads
  int32_t group;          // value heads per key head
  bool has_scalar_gate;
  bool knows_longest;  // likely_tokens is from the shape or the caller, and not just the total

  FK_HD int dim() const { return int(q.layout.channels); }
  FK_HD int value_dim() const { return int(v.layout.channels); }

  // With no tokens there may still be states to copy.
  bool is_empty() const { return sequences() == 0; }

  template <class Load = PlainLoad, class Int>
  FK_HD int64_t start_slot(Int index) const {
    return slot<Load>(index, last_accepted<Load>(index));
  }

  // Where the state goes after one of a sequence's tokens, or after token -1 of none. Negative if
  // nowhere.
  template <class Int>
  FK_HD int64_t slot_after(Int index, Int token, Int tokens, int64_t start) const {
    if (!drafts) return token == tokens - 1 ? start : -1;
    return token >= 0 && token < drafts ? slot(index, int32_t(token)) : -1;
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
