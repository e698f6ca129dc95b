// A token warp of the step kernel: finds a token, and leaves it in shared memory as the state's
// warps need it.
#pragma once

#include "fatkernels/ptx/barrier.cuh"
#include "ops/kda/params.h"
#include "ops/kda/pending_quad.cuh"
#include "ops/kda/quick_gates.cuh"

namespace fatattn::kernels {

using namespace fk::ptx;

constexpr int kStepBarrier = 1;

template <int kDim>
struct StepShared {
  struct Token {
    float4 decay[kDim / 4], key[kDim / 4], query[kDim / 4];  // normalized and scaled
    float values[2 * kWarpSize];                             // of the block's rows
    float strength, overlap;                                 // beta, and key . query
    int64_t slot;                                            // for the state after it
    char* out;
  };

  Token tokens[kMostTokenWarps];
  int32_t count;  // in the sequence; none if it is padding
};

// The block's place.
struct StepWork {
  int32_t index;
  int head, first_row;
};

template <int kDim>
class TokenWarp {
 public:
  using Shared = StepShared<kDim>;

  FK_DEVICE TokenWarp(const StepParams& params, const StepWork& work)
      : params_(params), problem_(params.problem), work_(work) {}

  FK_DEVICE void run(int warp, Shared& shared) {
    const KdaProblem& p = problem_;
    // Later, this would queue behind the states.
    prefetch_line_if(p.cu_seqlens && work_.index < p.batch, p.cu_seqlens.entry(work_.index + lane_id() % 2, 0));
    wait_for_previous_kernel();
    // Where the token is if all sequences are as long. It is on its way before that is known.
    const int32_t likely = p.cu_seqlens ? work_.index * int32_t(p.likely_tokens) + warp : warp;
    const int32_t outer = p.cu_seqlens ? 0 : work_.index;
    const bool may_be_there = uint32_t(likely) < uint32_t(p.max_tokens);
    int32_t fetched = may_be_there ? likely : -1;
    fetch(outer, fetched);
    fetch_gate(bias_, p.dt_bias, p.dt_bias.at(0, 0, work_.head), true);
    a_log_ = load_float_bits_if(p.a_log.is_array(), p.a_log.type, p.a_log.data,
                                work_.head * p.a_log.head_stride);
    const Sequence<int32_t> sequence = p.sequence(work_.index, p.start_slot(work_.index));
    const int32_t tokens = uniform(sequence.is_padding() ? 0 : sequence.tokens);
    if (warp == 0 && lane_id() == 0) shared.count = tokens;
    typename Shared::Token& own = shared.tokens[warp];
#pragma unroll 1
    for (int32_t first = 0;;) {
      const int32_t token = first + warp, position = uniform(sequence.first + token);
      const int64_t slot = p.slot_after(work_.index, tokens ? token : -1, tokens, sequence.slot);
      if (token < tokens) {
        if (FK_RARELY(position != fetched)) fetch(outer, fetched = position);
        prepare(own);
      }
      if (lane_id() == 0) own.slot = slot, own.out = p.out.at(outer, position, work_.head);
      sync_at(kStepBarrier, blockDim.x);
      if (!FK_RARELY((first += params_.token_warps) < tokens)) break;
      sync_at(kStepBarrier, blockDim.x);
    }
    if (FK_RARELY(uniform(sequence.is_padding()))) write_zeros(sequence, warp);
  }

 private:
  static constexpr int kQuads = kDim / (4 * kWarpSize);

  static FK_DEVICE int channel(int quad) { return 4 * (quad * kWarpSize + lane_id()); }
  FK_DEVICE int row(int i) const { return work_.first_row + i * kWarpSize + lane_id(); }
  FK_DEVICE bool has_row(int i) const {
    return row(i) < fk::min(problem_.value_dim(), work_.first_row + params_.block_rows);
  }

  struct Gates {
    PendingQuad quads[kQuads];
    uint32_t scalar;

    // One of the two was not loaded, and is zero.
    FK_DEVICE float at(Type type, int i) const {
      return quads[i / 4].at(type, i % 4) + widened(type, scalar);
    }
  };

  FK_DEVICE void fetch_gate(Gates& gates, const Rows& rows, const char* at, bool is_wanted) const {
    const bool is_scalar = problem_.has_scalar_gate;
    gates.scalar = load_float_bits_if(is_wanted && is_scalar && rows, rows.layout.format, at);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad)
      gates.quads[quad].fetch(rows.layout, at, channel(quad), is_wanted && !is_scalar);
  }

  // Nothing, at a negative position.
  FK_DEVICE void fetch(int32_t outer, int32_t position) {
    const KdaProblem& p = problem_;
    const int head = work_.head, key_head = params_.group.quotient(head);
    const bool is_real = position >= 0;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      q_[quad].fetch(p.q.layout, p.q.at(outer, position, key_head), channel(quad), is_real);
      k_[quad].fetch(p.q.layout, p.k.at(outer, position, key_head), channel(quad), is_real);
    }
    fetch_gate(g_, p.g, p.g.at(outer, position, head), is_real);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      values_[i] = load_float_bits_if(is_real && has_row(i), p.q.layout.format,
                                      p.v.at(outer, position, head),
                                      offset_of(row(i), p.v.layout.channel_stride));
    }
    beta_ = load_float_bits_if(is_real, p.beta.layout.format, p.beta.at(outer, position, head));
  }

  FK_DEVICE void prepare(typename Shared::Token& token) const {
    const KdaProblem& p = problem_;
    const Type type = p.q.layout.format;
    const float rate = fast_exp(widened(p.a_log.type, a_log_));
    float q[4 * kQuads], k[4 * kQuads], decay[4 * kQuads], products[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) {
      q[i] = q_[i / 4].at(type, i % 4), k[i] = k_[i / 4].at(type, i % 4);
      products[0] += q[i] * q[i], products[1] += k[i] * k[i], products[2] += q[i] * k[i];
      const float gate = g_.at(p.g.layout.format, i) + bias_.at(p.dt_bias.layout.format, i);
      decay[i] = fast_exp(quick_log_decay(p, gate, rate));
    }
    const float product = lanes_sum_each(products);
    const float factor = pick_if(p.normalizes, fast_rsqrt(product + kNormEpsilon), 1);
    const float query_factor = p.scale * __shfl_sync(kAllLanes, factor, 0);
    const float key_factor = __shfl_sync(kAllLanes, factor, kWarpSize / 4);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto scaled = [&](const float* all, float by) {
        const float* x = all + 4 * quad;
        return float4{x[0] * by, x[1] * by, x[2] * by, x[3] * by};
      };
      token.decay[channel(quad) / 4] = scaled(decay, 1);
      token.key[channel(quad) / 4] = scaled(k, key_factor);
      token.query[channel(quad) / 4] = scaled(q, query_factor);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) token.values[i * kWarpSize + lane_id()] = widened(type, values_[i]);
    const float strength = quick_strength(p, widened(p.beta.layout.format, beta_));
    if (lane_id() == kWarpSize / 2)
      token.strength = strength, token.overlap = product * query_factor * key_factor;
  }

  FK_DEVICE void write_zeros(const Sequence<int32_t>& sequence, int warp) const {
    const Rows& out = problem_.out;
#pragma unroll 1
    for (int32_t token = warp; token < sequence.tokens; token += params_.token_warps) {
#pragma unroll 1
      for (int i = 0; i < 2; ++i) {
        if (has_row(i)) out.write(out.at(sequence.outer, sequence.first + token, work_.head), row(i), 0);
      }
    }
  }

  const StepParams& params_;
  const KdaProblem& problem_;
  const StepWork& work_;
  PendingQuad q_[kQuads], k_[kQuads];
  Gates g_, bias_;
  uint32_t values_[2], beta_, a_log_;
};

}  // namespace fatattn::kernels
