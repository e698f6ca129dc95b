// A decode step, or a few draft tokens: little but reading and writing the state.
//
// A warp holds a few rows, in runs of four channels to a lane, and prepares the inputs for itself.
// So there is no barrier, and the path from the first load to the last store is straight.
#pragma once

#include "fatkernels/ptx/copy.cuh"
#include "fatkernels/ptx/math.cuh"
#include "ops/kda/params.h"

namespace fatattn::kernels {

using namespace fk::ptx;

// Four channels of any float type, as they were loaded: nothing waits for them until they are read.
struct PendingQuad {
  uint32_t word[4] = {};

  // Zeros past the row's end.
  FK_DEVICE void fetch(const RowLayout& layout, const char* row, int first) {
    const bool is_real = first < int(layout.channels), is_wide = layout.format == Type::kF32;
    asm volatile(
        "{ .reg .pred p, q; setp.ne.u32 p, %5, 0; setp.ne.u32 q, %6, 0; @p ld.global.v4.b32 "
        "{%0,%1,%2,%3}, [%4]; @q ld.global.v2.b32 {%0,%1}, [%4]; }"
        : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3])
        : "l"(stepped(row, first, is_wide ? 4 : 2)), "r"(int(is_real && is_wide)),
          "r"(int(is_real && !is_wide))
        : "memory");
  }

  FK_DEVICE float at(Type type, int i) const {
    return widened(type, type == Type::kF32 ? word[i] : word[i / 2] >> i % 2 * 16);
  }
};

// Within a few roundings even for the slowest decays, where the hardware's logarithm is not.
FK_DEVICE float decay_of(const KdaProblem& problem, float gate, float rate) {
  const float e = fast_exp(-fabsf(gate));
  const float series = e * (1 - e * (1 / 2.f - e * (1 / 3.f - e * (1 / 4.f - e * (1 / 5.f)))));
  const float softplus = fmaxf(gate, 0) + pick_if(e < 1 / 16.f, series, quick_log(1 + e));
  const float bounded = quick_divide(problem.lower_bound, 1 + fast_exp(-rate * gate));
  const float activated = pick_if(problem.gate == Gate::kSigmoid, bounded, -rate * softplus);
  return fast_exp(pick_if(problem.gate == Gate::kAsGiven, gate, activated));
}

template <int kDim, Type kStateType, bool kHasScalarGate>
class StepWarp {
 public:
  static constexpr int kRows = kda_step_rows(kDim), kQuads = kDim / (4 * kWarpSize);

  struct Token {
    PendingQuad q[kQuads], k[kQuads], g[kQuads];
    uint32_t value, beta;
  };

  FK_DEVICE StepWarp(const StepParams& params, int head, int first_row)
      : problem_(params.problem),
        head_(head),
        key_head_(params.group.quotient(head)),
        first_row_(first_row) {}

  FK_DEVICE void prefetch(int64_t slot) const {
    const int first = lane_id() % kRowLanes * (kDim / kRowLanes);
    prefetch_line_if(problem_.initial_state && slot >= 0 && first < problem_.dim(),
                     problem_.initial_state.at<int64_t>(slot, own_row(), head_) + first * kBytes);
  }

  FK_DEVICE void load(int64_t slot) {
    Quad quads[kRows][kQuads] = {};
    for_each_quad(problem_.initial_state, slot, [&](int row, int quad, char* source) {
      quads[row][quad] = load_once<Quad>(source);
    });
    fetch_gate(bias_, problem_.dt_bias, problem_.dt_bias.at(0, 0, head_));
    const HeadValues& a_log = problem_.a_log;
    a_log_ =
        load_float_bits_if(a_log.is_array(), a_log.type, a_log.data, head_ * a_log.head_stride);
#pragma unroll
    for (int i = 0; i < kRows * kChannels; ++i) {
      const uint32_t word = quads[i / kChannels][i / 4 % kQuads].word[i % 4 * kBytes / 4];
      state_[i / kChannels][i % kChannels] =
          decode_element<kStateType>(kBytes == 4 ? word : word >> i % 2 * 16);
    }
  }

  FK_DEVICE void store(int64_t slot) const {
    for_each_quad(problem_.final_state, slot, [&](int row, int quad, char* target) {
      const float* x = &state_[row][4 * quad];
      if constexpr (kBytes == 4) {
        store_as(target, float4{x[0], x[1], x[2], x[3]});
      } else {
        store_as(target, Quad{{to_pair(kStateType, x[0], x[1]), to_pair(kStateType, x[2], x[3])}});
      }
    });
  }

  FK_DEVICE Token fetch(int32_t outer, int32_t token) const {
    const KdaProblem& p = problem_;
    Token pending;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      pending.q[quad].fetch(p.q.layout, p.q.at(outer, token, key_head_), channel(quad));
      pending.k[quad].fetch(p.q.layout, p.k.at(outer, token, key_head_), channel(quad));
    }
    fetch_gate(pending.g, p.g, p.g.at(outer, token, head_));
    pending.value = load_float_bits_if(true, p.q.layout.format, p.v.at(outer, token, head_),
                                       offset_of(own_row(), p.v.layout.channel_stride));
    pending.beta = load_float_bits_if(true, p.beta.layout.format, p.beta.at(outer, token, head_));
    return pending;
  }

  // Gives the output of this lane's row. With S decayed, and u what is written, that is
  // S q + u (k . q); so one pass over the lanes finds every sum.
  FK_DEVICE float advance(const Token& token) {
    const KdaProblem& p = problem_;
    const Type type = p.q.layout.format;
    const float rate = fast_exp(widened(p.a_log.type, a_log_));
    float keys[kChannels], sums[2 * kRows] = {}, products[4] = {};
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const float q = token.q[i / 4].at(type, i % 4), k = keys[i] = token.k[i / 4].at(type, i % 4);
      const int gate = kHasScalarGate ? 0 : i;
      const float decay = decay_of(p,
                                   token.g[gate / 4].at(p.g.layout.format, gate % 4) +
                                       bias_[gate / 4].at(p.dt_bias.layout.format, gate % 4),
                                   rate);
      products[0] += q * q, products[1] += k * k, products[2] += q * k;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float x = state_[row][i] *= decay;
        sums[2 * row] += x * k, sums[2 * row + 1] += x * q;
      }
    }
    const float sum = lanes_sum_each(sums), product = lanes_sum_each(products);
    const float recalled = __shfl_sync(kAllLanes, sum, 0, kRowLanes);
    const float read = __shfl_sync(kAllLanes, sum, kRowLanes / 2, kRowLanes);
    const float factor = pick_if(p.normalizes, fast_rsqrt(product + kNormEpsilon), 1);
    const float query_factor = __shfl_sync(kAllLanes, factor, 0);
    const float key_factor = __shfl_sync(kAllLanes, factor, kWarpSize / 4);
    const float overlap = __shfl_sync(kAllLanes, product, kWarpSize / 2);

    const float beta = widened(p.beta.layout.format, token.beta);
    const float strength = pick_if(p.has_beta_logits, fast_reciprocal(1 + fast_exp(-beta)), beta);
    const float update =
        key_factor * strength * (widened(type, token.value) - key_factor * recalled);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float own = __shfl_sync(kAllLanes, update, row * kRowLanes);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) state_[row][i] += own * keys[i];
    }
    return p.scale * query_factor * (read + update * overlap);
  }

  FK_DEVICE void write(int32_t outer, int32_t token, float value) const {
    if (lane_id() % kRowLanes == 0)
      problem_.out.write(problem_.out.at(outer, token, head_), own_row(), value);
  }

 private:
  static constexpr int kBytes = element_bytes(kStateType);
  static constexpr int kChannels = 4 * kQuads;         // of a row, in a lane
  static constexpr int kRowLanes = kWarpSize / kRows;  // that get a row's sums
  using Quad = Words<4 * kBytes>;

  static FK_DEVICE int channel(int quad) { return 4 * (quad * kWarpSize + lane_id()); }
  FK_DEVICE int own_row() const { return first_row_ + lane_id() / kRowLanes; }

  static FK_DEVICE void fetch_gate(PendingQuad (&quads)[kQuads], const Rows& rows,
                                   const char* row) {
    if constexpr (kHasScalarGate) {
      quads[0].word[0] = load_float_bits_if(bool(rows), rows.layout.format, row);
    } else {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) quads[quad].fetch(rows.layout, row, channel(quad));
    }
  }

  template <class Action>
  FK_DEVICE void for_each_quad(const Rows& states, int64_t slot, Action action) const {
    char* start = states.at<int64_t>(slot, first_row_, head_);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      if (slot < 0 || channel(quad) >= int(states.layout.channels)) continue;
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        action(row, quad,
               stepped(start + channel(quad) * kBytes, row, int32_t(states.token_stride)));
    }
  }

  const KdaProblem& problem_;
  const int head_, key_head_, first_row_;
  float state_[kRows][kChannels];
  PendingQuad bias_[kQuads];
  uint32_t a_log_;
};

// The grid's blocks are numbered by sequence, head and rows.
template <int kDim, Type kStateType, bool kHasScalarGate>
__global__ void __launch_bounds__(kKdaSimtThreads, kDim == 128 ? kStepBlocks : 1)
    kda_step(const FK_GRID_CONSTANT StepParams params) {
  using Warp = StepWarp<kDim, kStateType, kHasScalarGate>;
  const KdaProblem& problem = params.problem;
  const int32_t states = params.row_blocks.quotient(blockIdx.x);
  const int32_t index = params.heads.quotient(states);
  const int first_row =
      params.row_blocks.remainder(blockIdx.x) * kda_simt_rows(kDim) + warp_id() * Warp::kRows;
  if (first_row >= problem.value_dim()) return;
  Warp warp(params, params.heads.remainder(states), first_row);
  // The layer's convolution may still be running.
  if (blockIdx.x < params.early_blocks) warp.prefetch(problem.start_slot<UncachedLoad>(index));
  wait_for_previous_kernel();
  let_next_kernel_start();

  // The state is on its way before the tokens' place is known.
  const int64_t start = problem.start_slot(index);
  warp.load(start);
  const Sequence<int32_t> sequence = problem.sequence(index, start);
  const int32_t outer = sequence.outer, first = sequence.first, tokens = uniform(sequence.tokens);
  if (FK_RARELY(uniform(start < 0 || tokens == 0))) {
#pragma unroll 1
    for (int32_t token = 0; token < tokens; ++token) warp.write(outer, first + token, 0);
    return warp.store(problem.slot_after(index, -1, 0, start));
  }
  typename Warp::Token next = warp.fetch(outer, first);
#pragma unroll 1
  for (int32_t token = 0; token < tokens; ++token) {
    const typename Warp::Token own = next;
    const int64_t target = problem.slot_after(index, token, tokens, start);
    if (token + 1 < tokens) next = warp.fetch(outer, first + token + 1);
    const float out = warp.advance(own);
    warp.store(target);
    warp.write(outer, first + token, out);
  }
}

}  // namespace fatattn::kernels
