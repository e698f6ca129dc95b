// Four channels of one row's unfinished result, and how such results are joined and stored.
#pragma once

#include "core/split.h"
#include "device/math.cuh"

namespace fatattn::kernels {

using namespace device;

struct Partial {
  SoftmaxState state;
  float4 sums{};

  // Moves the reference up to `reference`, which is not below the present one.
  FATATTN_DEVICE void raise(float reference) {
    const float factor = fast_exp(state.reference - reference);
    state = {reference, state.sum * factor};
    scale_sums(factor);
  }

  // The other's reference is not above this one's.
  FATATTN_DEVICE void add(const Partial& other) {
    const float weight = fast_exp(other.state.reference - state.reference);
    state.sum = fmaf(other.state.sum, weight, state.sum);
    sums = {fmaf(other.sums.x, weight, sums.x), fmaf(other.sums.y, weight, sums.y),
            fmaf(other.sums.z, weight, sums.z), fmaf(other.sums.w, weight, sums.w)};
  }

  // Joins parts first, first + step, ... below `count`, reading kBatch of them at a time so that
  // their latencies overlap. `record_of(part)` has its SoftmaxState at `state_offset`.
  template <int kBatch, class RecordOf>
  static FATATTN_DEVICE Partial join(int first, int step, int count, int channel, int state_offset,
                                     RecordOf record_of) {
    Partial total;
#pragma unroll 1
    for (; first < count; first += kBatch * step) {
      Partial parts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * step >= count) continue;
        const float* record = record_of(first + i * step);
        parts[i].state = *reinterpret_cast<const SoftmaxState*>(record + state_offset);
        parts[i].sums = *reinterpret_cast<const float4*>(record + channel);
      }
      float top = total.state.reference;
#pragma unroll
      for (const Partial& part : parts) top = fmaxf(top, part.state.reference);
      total.raise(top);
#pragma unroll
      for (const Partial& part : parts) total.add(part);
    }
    return total;
  }

  FATATTN_DEVICE void scale_sums(float factor) {
    sums = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
  }

  FATATTN_DEVICE void write_result(const AttentionProblem& problem, RowWriter& writer,
                                   int channel) const {
    writer.finish(state, channel == 0);
    const float values[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (channel + i < problem.value_dim()) writer.write(channel + i, values[i]);
    }
  }

  // Into the slot's record, or into the output if the slot is negative.
  template <class Int>
  FATATTN_DEVICE void write(const AttentionProblem& problem, const KeySplit& split,
                            const Request<Int>& request, int32_t slot, Int query, int head,
                            int channel) const {
    if (slot < 0) {
      RowWriter writer(problem, request, query, head);
      return write_result(problem, writer, channel);
    }
    float* record = split.record(problem, slot, int32_t(query), head);
    *reinterpret_cast<float4*>(record + channel) = sums;
    if (channel == 0) *reinterpret_cast<SoftmaxState*>(record + split.state_offset()) = state;
  }
};

}  // namespace fatattn::kernels
