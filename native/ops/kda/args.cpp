#include "ops/kda/args.h"

#include "api/entry.h"
#include "api/fields.h"
#include "api/index_checks.h"

namespace fatattn {
namespace {

// An array of [B, T, Hv], as rows that repeat their one value.
Rows scalar_rows(const Tensor& tensor, int64_t channels) {
  return {tensor.data(),
          tensor.stride(0),
          tensor.stride(1),
          tensor.stride(2),
          {tensor.type(), 0, channels, 0, 0}};
}

class Reader {
 public:
  Reader(const fatattn_kda_args& args, Purpose purpose) : args_(args), purpose_(purpose) {}

  KdaProblem read() {
    expect_known_bits("present", args_.present,
                      uint32_t{FATATTN_HAS_SCALE} | FATATTN_HAS_LOWER_BOUND | FATATTN_ZERO_PADDING);
    expect_known_bits("reserved", args_.reserved, 0);
    const Tensor q = tensor("q", args_.q), v = tensor("v", args_.v);
    read_rows(q, v);
    static_cast<Sequences&>(problem_) =
        read_sequences(q, tensor("cu_seqlens", args_.cu_seqlens), args_.present);
    read_hint();
    read_gates(v);
    read_activation();
    read_states();
    read_output(v);
    return problem_;
  }

 private:
  Tensor tensor(const char* name, const fatattn_tensor& raw) const { return {name, raw, purpose_}; }

  void read_rows(const Tensor& q, const Tensor& v) {
    const Tensor k = tensor("k", args_.k);
    q.required().expect_float().expect_rank(4, "[B, T, H, K]");
    k.required().expect_type(q.type(), ", like q").expect_shape(args_.q.shape, 4, "q's shape");
    v.required().expect_type(q.type(), ", like q").expect_rank(4, "[B, T, Hv, V]");
    v.expect_shape({q.size(0), q.size(1), v.size(2), v.size(3)}, "[B, T, Hv, V]");
    check_head_size(q, q.size(3), kMaxKdaDim);
    check_head_size(v, v.size(3), kMaxKdaDim);
    if (v.size(2) > kMaxHeads) bad_value("v has ", v.size(2), " heads; the limit is ", kMaxHeads);
    if (q.size(2) < 1 || v.size(2) < 1 || v.size(2) % q.size(2)) {
      bad_value("v has ", v.size(2), " heads, which is not a positive multiple of q's ", q.size(2),
                "; the layout is [B, T, heads, channels]");
    }
    problem_.heads = int32_t(v.size(2));
    problem_.group = int32_t(v.size(2) / q.size(2));
    problem_.q = rows_of(q, q.row_layout());
    problem_.k = rows_of(k, k.row_layout());
    problem_.v = rows_of(v, v.row_layout());
    problem_.normalizes = read_flag("normalize_qk", args_.normalize_qk);
    problem_.scale = read_number("scale", args_.present & FATATTN_HAS_SCALE, args_.scale,
                                 float(1 / std::sqrt(problem_.dim())));
  }

  void read_hint() {
    problem_.likely_tokens =
        likely_length("max_seqlen", args_.max_seqlen, !problem_.cu_seqlens, problem_.max_tokens);
    problem_.knows_longest = !problem_.cu_seqlens || args_.max_seqlen;
  }

  void read_gates(const Tensor& v) {
    const Tensor g = tensor("g", args_.g), beta = tensor("beta", args_.beta);
    const int64_t shape[] = {v.size(0), v.size(1), v.size(2), problem_.dim()};
    beta.required().expect_float().expect_shape(shape, 3, "[B, T, Hv]");
    problem_.beta = scalar_rows(beta, 1);
    problem_.has_beta_logits = read_flag("beta_logits", args_.beta_logits);

    const bool is_scalar = g.required().expect_float().rank() == 3;
    g.expect_shape(
        shape, is_scalar ? 3 : 4,
        is_scalar ? "[B, T, Hv], or else [B, T, Hv, K]" : "[B, T, Hv, K], or else [B, T, Hv]");
    problem_.has_scalar_gate = is_scalar;
    problem_.g = is_scalar ? scalar_rows(g, problem_.dim()) : rows_of(g, g.row_layout());
    if (const Tensor bias = tensor("dt_bias", args_.dt_bias)) {
      bias.expect_float().expect_shape(shape + 2, g.rank() - 2, "g's shape after B and T");
      problem_.dt_bias = {
          bias.data(), 0, 0, bias.stride(0),
          is_scalar ? RowLayout{bias.type(), 0, problem_.dim(), 0, 0} : bias.row_layout()};
    }
  }

  void read_activation() {
    const bool is_bounded = args_.present & FATATTN_HAS_LOWER_BOUND;
    problem_.lower_bound = read_number("lower_bound", is_bounded, args_.lower_bound, 0);
    const Tensor a_log = tensor("a_log", args_.a_log);
    if (!a_log) {
      if (!is_bounded && !problem_.dt_bias) return;
      bad_value(
          is_bounded ? "lower_bound" : "dt_bias",
          " is given without a_log. It belongs to the gate's activation, and without a_log, g "
          "is the log-decay itself");
    }
    if (problem_.lower_bound > 0) {
      bad_value("lower_bound is ", problem_.lower_bound, "; a log-decay cannot be positive");
    }
    a_log.expect_float().expect_shape({problem_.heads}, "[Hv]");
    problem_.a_log = {a_log.data(), 0, a_log.stride(0), a_log.type(), 0};
    problem_.gate = is_bounded ? Gate::kSigmoid : Gate::kSoftplus;
  }

  Rows state_rows(const Tensor& states) const {
    if (!states) return {};
    if (states.type() != Type::kF32 && states.type() != Type::kBf16) {
      fail(Status::kType, states.name(), " is ", name_of(states.type()),
           "; it must be fp32 or bf16");
    }
    states.expect_shape(
        {problem_.slots, problem_.heads, problem_.value_dim(), problem_.dim()},
        problem_.state_indices ? "[slots, Hv, V, K]" : "[N, Hv, V, K], for N sequences");
    return {states.data(), states.stride(0), states.stride(2), states.stride(1),
            states.row_layout()};
  }

  void read_drafts(const Tensor& indices, const Tensor& accepted) {
    const int64_t needed = problem_.cu_seqlens ? 1 : fk::max<int64_t>(problem_.max_tokens, 1);
    problem_.drafts = checked_drafts(fk::max(indices.size(1), needed));
    indices.expect_shape({problem_.batch, problem_.drafts},
                         "a slot for each token of each sequence");
    std::swap(problem_.state_indices.stride, problem_.state_indices.row_stride);
    problem_.likely_tokens = fk::min<int64_t>(problem_.likely_tokens, problem_.drafts);
    if (accepted)
      problem_.accepted = accepted.expect_shape({problem_.batch}, "one per sequence").indices();
  }

  void read_states() {
    const Tensor initial = tensor("initial_state", args_.initial_state),
                 final = tensor("final_state", args_.final_state);
    const Tensor indices = tensor("state_indices", args_.state_indices),
                 accepted = tensor("accepted", args_.accepted);
    if (indices) {
      if (!final) bad_value("state_indices needs final_state, the pool that the states go to");
      problem_.slots = final.expect_rank(4, "[slots, Hv, V, K]").size(0);
      problem_.state_indices = indices.indices();
    }
    if (indices && indices.rank() == 2) {
      read_drafts(indices, accepted);
    } else if (accepted) {
      bad_value("accepted needs state_indices of [N, T], with a slot for each token");
    } else if (indices) {
      indices.expect_shape({problem_.batch}, "one per sequence, or [N, T] for one per token");
    }
    problem_.initial_state = state_rows(initial);
    problem_.final_state = state_rows(final);
    if (final) final.expect_writable();
  }

  void read_output(const Tensor& v) {
    const Tensor out = tensor("out", args_.out);
    if (purpose_ == Purpose::kRun) out.required();
    if (!out) return;
    out.expect_type(v.type(), ", like v")
        .expect_shape(args_.v.shape, 4, "v's shape")
        .expect_writable();
    problem_.out = rows_of(out, out.row_layout());
  }

  const fatattn_kda_args& args_;
  const Purpose purpose_;
  KdaProblem problem_{};
};

}  // namespace

Sequences read_sequences(const Tensor& tokens, const Tensor& offsets, uint32_t present) {
  if (offsets && tokens.size(0) != 1) {
    bad_value(tokens.name(), " has a batch of ", tokens.size(0),
              "; with cu_seqlens it must be [1, T, ", tokens.rank() == 4 ? "H, K]" : "C]");
  }
  Sequences found{};
  found.batch = found.slots = offsets ? sequence_count(offsets) : tokens.size(0);
  found.cu_seqlens = offsets.indices();
  found.max_tokens = tokens.size(1);
  found.total_tokens = tokens.size(0) * tokens.size(1);
  found.zeroes_padding = offsets && present & FATATTN_ZERO_PADDING;
  return found;
}

int32_t checked_drafts(int64_t tokens) {
  if (tokens > kMaxDrafts)
    bad_value("a state is to be kept for each of ", tokens, " tokens; the limit is ", kMaxDrafts);
  return int32_t(tokens);
}

void check_sequences(const Call& call, const Sequences& sequences, int32_t slots_each) {
  if (!checks_contents(call)) return;
  if (sequences.state_indices) {
    checked_slots(call, "state_indices", sequences.state_indices, sequences.batch, sequences.slots,
                  slots_each);
  }
  Indices offsets = sequences.cu_seqlens;
  HostCopies copies(call);
  copies.fetch(offsets, sequences.batch + 1);
  for (int64_t index = 0; offsets && index < sequences.batch; ++index) {
    const int64_t tokens = checked_length("cu_seqlens", offsets, index, sequences.total_tokens);
    if (sequences.drafts && tokens > sequences.drafts) {
      bad_value("sequence ", index, " has ", tokens,
                " tokens, but there is room for the states of ", sequences.drafts);
    }
  }
}

KdaProblem read_kda(const fatattn_kda_args& args, Purpose purpose) {
  return Reader(args, purpose).read();
}

}  // namespace fatattn
