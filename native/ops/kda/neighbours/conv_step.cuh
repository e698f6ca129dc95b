// The convolution of a decode step, or of a few draft tokens, with four taps and a state. A thread
// takes a channel of one sequence. It gives the bits that ConvChannels would, in far less code.
#pragma once

#include "ops/kda/neighbours/params.h"
#include "ops/kda/pending_sequence.cuh"

namespace fatattn::kernels {

// Blocks lie along the channels in x, and the sequences in y.
__global__ void __launch_bounds__(kNeighbourThreads)
    conv_step(const FK_GRID_CONSTANT ConvStepParams params) {
  const Sequences& all = params.sequences;
  const StepRows &x = params.x, &state = params.state;
  const int32_t channel = blockIdx.x * kNeighbourThreads + threadIdx.x, index = blockIdx.y;
  const int32_t outer = all.cu_seqlens ? 0 : index;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  if (channel >= params.channels) return;
  const auto write = [&](int32_t token, float value) {
    params.out.store(true, params.out.at(outer, token, 0, channel), value);
  };
  const auto write_zeros = [&](int32_t first, int32_t count) {
#pragma unroll 1
    for (int32_t token = 0; token < count; ++token) write(first + token, 0);
  };
  if (FK_RARELY(index >= int32_t(all.batch))) {
    const Sequence<int32_t> padding = all.sequence(index, -1);
    return write_zeros(padding.first, padding.tokens);
  }

  // The first token is on its way before its place is known.
  const PendingSequence sequence(all, index);
  const PendingIndex own_slot = sequence.fetch_slot(0);
  const int32_t likely = sequence.likely_first(fk::max(all.drafts, 1));
  uint32_t input = x.fetch(likely >= 0, x.at(outer, likely, 0, channel));
  uint32_t weights[kMostTaps], stored[kHistory];
#pragma unroll
  for (int tap = 0; tap < kMostTaps; ++tap)
    weights[tap] = params.weight.fetch(true, params.weight.at(0, tap, 0, channel));
  const uint32_t bias = params.bias.fetch(true, params.bias.at(0, 0, 0, channel));
  const bool has_state = ptx::load_if(
      params.has_state, ptx::stepped(params.has_state, index, params.has_state_stride), uint8_t{1});
  const int32_t slot = sequence.slot(own_slot);
  char* columns = state.at(slot, 0, 0, channel);
  const auto column = [&](int i) { return ptx::stepped(columns, i, state.token_stride); };
#pragma unroll
  for (int i = 0; i < kHistory; ++i)
    stored[i] = state.fetch(slot >= 0 && has_state, column(sequence.column() + i));
  const int32_t first = sequence.first(), count = sequence.tokens();
  if (FK_RARELY(slot < 0)) return write_zeros(first, count);
  if (FK_RARELY(first != likely)) input = x.fetch(count > 0, x.at(outer, first, 0, channel));

  float window[kMostTaps];
#pragma unroll
  for (int i = 0; i < kHistory; ++i) window[i + 1] = state.value(stored[i]);
#pragma unroll 1
  for (int32_t token = 0; token < count; ++token) {
    float y = params.bias.value(bias);
#pragma unroll
    for (int tap = 0; tap < kMostTaps; ++tap) {
      window[tap] = tap < kHistory ? window[tap + 1] : x.value(input);
      y = fmaf(params.weight.value(weights[tap]), window[tap], y);
    }
    input = x.fetch(token + 1 < count, x.at(outer, first + token + 1, 0, channel));
    write(first + token, activated(params.activation, y));
    // The next step may follow any of the drafts.
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      if (FK_RARELY(token < all.drafts))
        state.store(token == 0 || i == kHistory - 1, column(token + i), window[i + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < kHistory; ++i) state.store(!all.drafts, column(i), window[i + 1]);
}

}  // namespace fatattn::kernels
