// A decode step, or a few draft tokens: little but reading and writing the state.
//
// A block takes 32 rows of it, and a lane four runs of four channels in two of those. Each thread
// also brings one channel of the tokens to shared memory, while the state is on its way.
#pragma once

#include "fatkernels/ptx/math.cuh"
#include "ops/kda/params.h"
#include "ops/kda/pending_float.cuh"
#include "ops/kda/pending_sequence.cuh"
#include "ops/kda/quick_gates.cuh"

namespace fatattn::kernels {

using namespace fk::ptx;

template <int kDim, Type kStateType, int kTokens>
class Step {
 public:
  struct alignas(16) Token {
    float decay[kDim], key[kDim], query[kDim], values[kStepRows];
    float strength;
    int32_t slot;  // for the state after it
  };

  // The grid's blocks are numbered by sequence, head and rows.
  FK_DEVICE explicit Step(const StepParams& params)
      : params_(params),
        all_(params.sequences),
        index_(params.heads.quotient(params.row_blocks.quotient(blockIdx.x))),
        head_(params.heads.remainder(params.row_blocks.quotient(blockIdx.x))),
        outer_(all_.cu_seqlens ? 0 : index_),
        first_row_(params.row_blocks.remainder(blockIdx.x) * kStepRows) {}

  FK_DEVICE void run(Token (&tokens)[kTokens]) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (FK_RARELY(index_ >= int32_t(all_.batch))) {
      const Sequence<int32_t> padding = all_.sequence(index_, -1);
      return write_zeros(padding.first, padding.tokens);
    }

    const PendingSequence sequence(all_, index_);
    const int32_t start = sequence.slot(sequence.fetch_slot(sequence.column()));
    load(start);
    const StepRows &dt_bias = params_.dt_bias, &a_log = params_.a_log;
    const auto bias =
        PendingFloat::fetched_if(has_channel(), dt_bias.type, dt_bias.at(0, 0, head_, thread_));
    const auto log_rate = PendingFloat::fetched_if(true, a_log.type, a_log.at(0, 0, head_, 0));

    if (kTokens == 1 && FK_RARELY(index_ < int32_t(all_.batch) - params_.lead))
      prefetch_state(index_ + params_.lead);

    // The first tokens are on their way before their place is known.
    int32_t place = sequence.likely_first(params_.likely_tokens), done = 0, count;
#pragma unroll 1
    do {
      thread_ = fresh_thread_id();
      Inputs inputs[kTokens];
#pragma unroll
      for (int i = 0; i < kTokens; ++i) inputs[i] = fetch(place + i);
      const int32_t fetched = place, own = done + thread_ % kTokens;
      const int32_t draft_slot = own < all_.drafts ? sequence.slot(sequence.fetch_slot(own)) : -1;
      count = uniform(start < 0 ? 0 : sequence.tokens());
      place = uniform(sequence.first() + done);
      if (FK_RARELY(fetched != place || count == 0)) continue;

      const float rate = fast_exp(log_rate.value(a_log.type));
#pragma unroll 1
      for (Token& token : tokens) {
        stage(inputs[0], bias.value(dt_bias.type), rate, token);
#pragma unroll
        for (int i = 1; i < kTokens; ++i) inputs[i - 1] = inputs[i];
      }
      if (thread_ < kTokens)
        tokens[thread_].slot = own == count - 1 && !all_.drafts ? start : draft_slot;
      __syncthreads();
#pragma unroll 1
      for (int i = 0; i < kTokens && done < count; ++i, ++done, ++place) {
        thread_ = fresh_thread_id();
        const float out = advance(tokens[i]);
        store(tokens[i].slot);
        write(place, out);
      }
      if (done == count) return;
      __syncthreads();
    } while (FK_RARELY(count > 0));
    store(all_.drafts ? -1 : start);
    write_zeros(sequence.first(), sequence.tokens());
  }

 private:
  static constexpr int kBytes = element_bytes(kStateType), kRowLanes = kDim / 16;
  using Quad = Words<4 * kBytes>;

  // A channel of each, and the value of own_row().
  struct Inputs {
    uint32_t query, key, value;
    PendingFloat gate, beta;
  };

  FK_DEVICE int part() const { return thread_ % kRowLanes; }
  FK_DEVICE int channel(int quad) const { return 4 * (quad * kRowLanes + part()); }
  FK_DEVICE int row() const { return first_row_ + thread_ / kRowLanes * 2; }  // the first of two
  FK_DEVICE int own_row() const { return row() + part() % 2; }
  FK_DEVICE bool has_rows() const { return row() < params_.value_dim; }
  FK_DEVICE bool has_channel() const { return thread_ < params_.dim; }

  FK_DEVICE Inputs fetch(int32_t token) const {
    const bool is_wanted = uint32_t(token) < uint32_t(all_.max_tokens);
    const StepParams& p = params_;
    const int key_head = p.group.quotient(head_);
    const bool is_real = is_wanted && has_channel();
    return {p.k.fetch(is_real, p.q.at(outer_, token, key_head, thread_)),
            p.k.fetch(is_real, p.k.at(outer_, token, key_head, thread_)),
            p.k.fetch(is_wanted && has_rows(), p.v.at(outer_, token, head_, own_row())),
            PendingFloat::fetched_if(is_real, p.g.type, p.g.at(outer_, token, head_, thread_)),
            PendingFloat::fetched_if(is_wanted, p.beta.type, p.beta.at(outer_, token, head_, 0))};
  }

  FK_DEVICE void stage(const Inputs& inputs, float bias, float rate, Token& token) const {
    const StepParams& p = params_;
    token.decay[thread_] =
        fast_exp(quick_log_decay(p.rule, inputs.gate.value(p.g.type) + bias, rate));
    token.key[thread_] = p.k.value(inputs.key);
    token.query[thread_] = p.k.value(inputs.query);
    const float strength = quick_strength(p.rule, inputs.beta.value(p.beta.type));
    if (part() < 2) token.values[own_row() - first_row_] = p.k.value(inputs.value);
    if (thread_ == 0) token.strength = strength;
  }

  // The block's rows of a later sequence, so that memory stays busy while blocks start and end.
  FK_DEVICE void prefetch_state(int32_t index) const {
    const Indices& indices = all_.state_indices;
    const uint32_t slot = indices ? indices.low_word(index, 0) : index;
    const int first = part() / 2 * 32;
    prefetch_line_if(params_.initial_state.type != Type::kNone && slot < uint32_t(all_.slots) &&
                         first < params_.dim && has_rows(),
                     params_.initial_state.at(slot, own_row(), head_, first));
  }

  // Calls action(whether it exists, its address, its values).
  template <class Action>
  FK_DEVICE void for_each_quad(const StepRows& states, int32_t slot, Action action) {
    const int channels = states.type != Type::kNone && slot >= 0 && has_rows() ? params_.dim : 0;
    char* start = states.at(slot, row(), head_, channel(0));
#pragma unroll
    for (int half = 0; half < 2; ++half, start += states.token_stride) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        action(channel(i) < channels, start + i * kRowLanes * sizeof(Quad), state_[half][i]);
    }
  }

  FK_DEVICE void load(int32_t slot) {
    for_each_quad(params_.initial_state, slot, [&](bool is_real, char* source, float4& x) {
      const Quad stored = is_real ? load_once<Quad>(source) : Quad{};
      if constexpr (kBytes == 4) {
        x = bit_cast<float4>(stored);
      } else {
        const float2 low = unpack<true>(stored.word[0]), high = unpack<true>(stored.word[1]);
        x = {low.x, low.y, high.x, high.y};
      }
    });
  }

  FK_DEVICE void store(int32_t slot) {
    for_each_quad(params_.final_state, slot, [&](bool is_real, char* target, const float4& x) {
      if constexpr (kBytes == 4) {
        store_if(is_real, target, bit_cast<uint4>(x));
      } else {
        store_if(is_real, target, Quad{{pack_bf16(x.x, x.y), pack_bf16(x.z, x.w)}});
      }
    });
  }

  FK_DEVICE void write(int32_t token, float value) const {
    params_.out.store(part() < 2 && has_rows(), params_.out.at(outer_, token, head_, own_row()),
                      value);
  }

  FK_DEVICE void write_zeros(int32_t first, int32_t count) const {
#pragma unroll 1
    for (int32_t token = 0; token < count; ++token) write(first + token, 0);
  }

  FK_DEVICE float4 quad_of(const float (&all)[kDim], int quad) const {
    return *reinterpret_cast<const float4*>(all + channel(quad));
  }

  static FK_DEVICE float dot(float4 a, float4 b, float sum) {
    return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
  }

  // Even lanes get the sum of `even` over a row's lanes, and odd ones that of `odd`.
  FK_DEVICE float row_sums(float even, float odd) const {
    const bool is_odd = part() % 2;
    return lanes_sum<2, kRowLanes>((is_odd ? odd : even) +
                                   __shfl_xor_sync(kAllLanes, is_odd ? even : odd, 1));
  }

  // Gives the output of own_row(). With S decayed, and u what is written, that is S q + u (k . q);
  // so one pass finds every sum.
  FK_DEVICE float advance(const Token& token) {
    float recalled[2] = {}, read[2] = {}, key_squares = 0, query_squares = 0, overlap = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 decay = quad_of(token.decay, i), key = quad_of(token.key, i),
                   query = quad_of(token.query, i);
      key_squares = dot(key, key, key_squares);
      query_squares = dot(query, query, query_squares);
      overlap = dot(key, query, overlap);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float4& x = state_[row][i];
        x = {x.x * decay.x, x.y * decay.y, x.z * decay.z, x.w * decay.w};
        recalled[row] = dot(x, key, recalled[row]);
        read[row] = dot(x, query, read[row]);
      }
    }
    const float factor =
        pick_if(params_.rule.normalizes,
                fast_rsqrt(row_sums(key_squares, query_squares) + kNormEpsilon), 1);
    const float key_factor = __shfl_sync(kAllLanes, factor, 0);
    const float update =
        key_factor * token.strength *
        (token.values[own_row() - first_row_] - key_factor * row_sums(recalled[0], recalled[1]));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float u = __shfl_sync(kAllLanes, update, row, kRowLanes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 key = quad_of(token.key, i);
        float4& x = state_[row][i];
        x = {fmaf(u, key.x, x.x), fmaf(u, key.y, x.y), fmaf(u, key.z, x.z), fmaf(u, key.w, x.w)};
      }
    }
    return params_.rule.scale * __shfl_sync(kAllLanes, factor, 1) *
           (row_sums(read[0], read[1]) + update * lanes_sum<1, kRowLanes>(overlap));
  }

  const StepParams& params_;
  const Sequences& all_;
  const int32_t index_, head_, outer_;
  const int first_row_;
  unsigned thread_ =
      threadIdx.x;  // read anew in loops, or what follows from it would fill the registers
  float4 state_[2][4];
};

// On a multiprocessor. Only Hopper's code is known to fit so few registers.
template <int kDim, int kTokens>
constexpr int kStepBlocks = (kArch != 90                   ? 384
                             : kDim == 128 && kTokens == 1 ? kStepThreads
                                                           : 512) /
                            kDim;

template <int kDim, Type kStateType, int kTokens>
__global__ void __launch_bounds__(kDim, kStepBlocks<kDim, kTokens>)
    kda_step(const FK_GRID_CONSTANT StepParams params) {
  __shared__ typename Step<kDim, kStateType, kTokens>::Token tokens[kTokens];
  Step<kDim, kStateType, kTokens>(params).run(tokens);
}

}  // namespace fatattn::kernels
