// Four channels of one row's unfinished result, and how such results are combined and stored.
#pragma once

#include "fatkernels/ptx/grid.cuh"
#include "fatkernels/ptx/math.cuh"
#include "ops/attention/common/split.h"

namespace fatattn::kernels {

using namespace fk::ptx;

struct Partial {
  SoftmaxState state;
  float sums[4] = {};

  // Past L1, since other blocks wrote it.
  static FK_DEVICE Partial load(const float* record, int channel, int state_offset) {
    const float4 x = __ldcg(reinterpret_cast<const float4*>(record + channel));
    return {bit_cast<SoftmaxState>(__ldcg(reinterpret_cast<const float2*>(record + state_offset))),
            {x.x, x.y, x.z, x.w}};
  }

  // Into the record of the segment's slot, or into the output if the request is whole.
  FK_DEVICE void store(const AttentionProblem& problem, const KeySplit& split,
                       const Segment& segment, float* first_record, const RowTarget& target,
                       int channel) const {
    if (segment.slots.count == 1) return target.write(problem, state, channel, sums);
    float* record = split.in_slot(first_record, segment.slots[segment.part]);
    *reinterpret_cast<float4*>(record + channel) = {sums[0], sums[1], sums[2], sums[3]};
    if (channel == 0) *reinterpret_cast<SoftmaxState*>(record + split.state_offset()) = state;
  }

  FK_DEVICE void scale_sums(float factor) {
#pragma unroll
    for (float& sum : sums) sum *= factor;
  }

  FK_DEVICE void add_sums(float4 other, float weight) {
    sums[0] = fmaf(other.x, weight, sums[0]);
    sums[1] = fmaf(other.y, weight, sums[1]);
    sums[2] = fmaf(other.z, weight, sums[2]);
    sums[3] = fmaf(other.w, weight, sums[3]);
  }

  // Moves the reference up to `reference`, which is not below the present one.
  FK_DEVICE void raise(float reference) {
    const float factor = fast_exp(state.reference - reference);
    state = {reference, state.sum * factor};
    scale_sums(factor);
  }

  // Combines `part_at(i)` for i = first, first + step, ... below `count`. It reads kBatch at a
  // time, so that their latencies overlap; reads past the end repeat the last part, and weigh
  // nothing.
  template <int kBatch, class PartAt>
  static FK_DEVICE Partial combine(int first, int step, int count, PartAt part_at) {
    Partial total;
#pragma unroll 1
    for (int base = 0; base < count; base += kBatch * step) {
      Partial parts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        parts[i] = part_at(fk::min(base + first + i * step, count - 1));
      total.add(parts, [&](int i) { return base + first + i * step < count; });
    }
    return total;
  }

  template <int kCount, class IsReal>
  FK_DEVICE void add(const Partial (&parts)[kCount], IsReal is_real) {
    float top = state.reference;
#pragma unroll
    for (const Partial& part : parts) top = fmaxf(top, part.state.reference);
    raise(top);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float weight = is_real(i) ? fast_exp(parts[i].state.reference - top) : 0;
      state.sum = fmaf(parts[i].state.sum, weight, state.sum);
      add_sums(bit_cast<float4>(parts[i].sums), weight);
    }
  }

  // Combines the lanes whose numbers differ only from `first_bit` up.
  FK_DEVICE void combine_lanes(int first_bit) {
    float top = state.reference;
#pragma unroll
    for (int bit = kWarpSize / 2; bit > 0; bit /= 2) {
      if (bit >= first_bit) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, bit));
    }
    raise(top);
#pragma unroll 1
    for (int bit = first_bit; bit < kWarpSize; bit *= 2) {
      state.sum += __shfl_xor_sync(kAllLanes, state.sum, bit);
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, bit);
    }
  }
};

}  // namespace fatattn::kernels
