// A decode step, or a few draft tokens: little but reading and writing the state. Its warps run few
// instructions, since a token's inputs are prepared once for a block, while the state is on its way.
#pragma once

#include "ops/kda/recurrent/step_tokens.cuh"

namespace fatattn::kernels {

// A lane holds four runs of four channels, in two rows.
template <int kDim, Type kStateType>
class StateWarp {
 public:
  using Shared = StepShared<kDim>;

  FK_DEVICE StateWarp(const StepParams& params, const StepWork& work, int warp)
      : params_(params),
        problem_(params.problem),
        work_(work),
        own_row_(warp * kda_step_rows(kDim) + lane_id() / kRowLanes * 2),
        row_(work.first_row + own_row_) {}

  FK_DEVICE void run(const Shared& shared) {
    // The layer's convolution may still be running.
    if (blockIdx.x < params_.early_blocks) prefetch(problem_.start_slot<UncachedLoad>(work_.index));
    wait_for_previous_kernel();
    let_next_kernel_start();
    load(problem_.start_slot(work_.index));
    sync_at(kStepBarrier, blockDim.x);
    const int32_t count = uniform(shared.count);
    // With no token, the state may still be copied.
#pragma unroll 1
    for (int32_t done = 0, place = 0;;) {
      const typename Shared::Token& token = shared.tokens[place];
      const float out = count ? advance(token) : 0;
      store(token.slot);
      if (count && part() < 2 && row_ < problem_.value_dim())
        problem_.out.write(token.out, row_ + part(), out);
      if (++done >= count) return;
      if (!FK_RARELY(++place == params_.token_warps)) continue;
      place = 0;
      sync_at(kStepBarrier, blockDim.x);
      sync_at(kStepBarrier, blockDim.x);
    }
  }

 private:
  static constexpr int kBytes = element_bytes(kStateType), kRowLanes = kDim / 16;
  using Quad = Words<4 * kBytes>;

  static FK_DEVICE int part() { return lane_id() % kRowLanes; }
  static FK_DEVICE int quad(int i) { return i * kRowLanes + part(); }

  FK_DEVICE void prefetch(int64_t slot) const {
    const int first = part() / 2 * 32;
    prefetch_line_if(
        problem_.initial_state && slot >= 0 && first < problem_.dim() && row_ < problem_.value_dim(),
        problem_.initial_state.at<int64_t>(slot, row_ + part() % 2, work_.head) + first * kBytes);
  }

  // Calls action(whether it exists, its address, its values).
  template <class Action>
  FK_DEVICE void for_each_quad(const Rows& states, int64_t slot, Action action) {
    const int quads = slot >= 0 && row_ < problem_.value_dim() ? int(states.layout.channels) / 4 : 0;
    char* start = states.at<int64_t>(slot, row_, work_.head) + part() * sizeof(Quad);
#pragma unroll
    for (int row = 0; row < 2; ++row, start += states.token_stride) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        action(quad(i) < quads, start + i * kRowLanes * sizeof(Quad), state_[row][i]);
    }
  }

  FK_DEVICE void load(int64_t slot) {
    for_each_quad(problem_.initial_state, slot, [&](bool is_real, char* source, float4& x) {
      const Quad stored = is_real ? load_once<Quad>(source) : Quad{};
      if constexpr (kBytes == 4) {
        x = bit_cast<float4>(stored);
      } else {
        const float2 low = unpack<true>(stored.word[0]), high = unpack<true>(stored.word[1]);
        x = {low.x, low.y, high.x, high.y};
      }
    });
  }

  FK_DEVICE void store(int64_t slot) {
    for_each_quad(problem_.final_state, slot, [&](bool is_real, char* target, const float4& x) {
      if constexpr (kBytes == 4) {
        store_if(is_real, target, bit_cast<uint4>(x));
      } else {
        store_if(is_real, target, Quad{{pack_bf16(x.x, x.y), pack_bf16(x.z, x.w)}});
      }
    });
  }

  static FK_DEVICE float dot(float4 a, float4 b, float sum) {
    return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
  }

  // Gives the output of row part() % 2. With S decayed, and u what is written, that is
  // S q + u (k . q); so one pass finds every sum.
  FK_DEVICE float advance(const typename Shared::Token& token) {
    float recalled[2] = {}, read[2] = {}, updates[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 decay = token.decay[quad(i)], key = token.key[quad(i)], query = token.query[quad(i)];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float4& x = state_[row][i];
        x = {x.x * decay.x, x.y * decay.y, x.z * decay.z, x.w * decay.w};
        recalled[row] = dot(x, key, recalled[row]);
        read[row] = dot(x, query, read[row]);
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      updates[row] =
          token.strength * (token.values[own_row_ + row] - lanes_sum<1, kRowLanes>(recalled[row]));
      read[row] = lanes_sum<1, kRowLanes>(read[row]) + updates[row] * token.overlap;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4 key = token.key[quad(i / 2)];
      const float u = updates[i % 2];
      float4& x = state_[i % 2][i / 2];
      x = {fmaf(u, key.x, x.x), fmaf(u, key.y, x.y), fmaf(u, key.z, x.z), fmaf(u, key.w, x.w)};
    }
    return part() % 2 ? read[1] : read[0];
  }

  const StepParams& params_;
  const KdaProblem& problem_;
  const StepWork& work_;
  const int own_row_, row_;  // this lane's first, in the block and in the head
  float4 state_[2][4];
};

// The grid's blocks are numbered by sequence, head and rows. The token warps come first.
template <int kDim, Type kStateType>
__global__ void __launch_bounds__((kMostStateWarps + kMostTokenWarps) * kWarpSize, 2)
    kda_step(const FK_GRID_CONSTANT StepParams params) {
  __shared__ StepShared<kDim> shared;
  const int32_t states = params.row_blocks.quotient(blockIdx.x);
  const StepWork work{params.heads.quotient(states), params.heads.remainder(states),
                      params.row_blocks.remainder(blockIdx.x) * params.block_rows};
  const int warp = warp_id();
  if (warp < params.token_warps) {
    TokenWarp<kDim>(params, work).run(warp, shared);
  } else {
    StateWarp<kDim, kStateType>(params, work, warp - params.token_warps).run(shared);
  }
}

}  // namespace fatattn::kernels
