// The kernels of append_kv with norms and rotary embedding.
#pragma once

#include "common/raw_vec8.cuh"
#include "fatkernels/ptx/grid.cuh"
#include "fatkernels/ptx/math.cuh"
#include "ops/cache/elementwise/params.h"

namespace fatattn::kernels {

using namespace fk::ptx;

FK_DEVICE void write_staged(const RotaryRow& row, char* target, const float* values, int lane,
                            int lanes) {
  with_format(row.part().to.layout.format, [&](auto tag) {
#pragma unroll 1
    for (int unit = lane; unit < row.units(); unit += lanes)
      row.write<decltype(tag)::value>(target, unit, values);
  });
}

// A warp takes a row. It passes through shared memory, since q changes in place.
__global__ void __launch_bounds__(kCacheThreads)
    rotary_simt(const FK_GRID_CONSTANT RotaryProblem problem) {
  constexpr int kWarps = kCacheThreads / kWarpSize, kEach = 4;
  __shared__ float rows[kWarps][round_up(kMaxRotatedDim, kEach * kWarpSize)];
  float* values = rows[warp_id()];
  const int64_t index = (int64_t(blockIdx.y) * gridDim.x + blockIdx.x) * kWarps + warp_id();
  RotaryRow row(problem, index);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (index >= problem.rows()) return;

  row.look_up();
  const int channels = row.part().channels();
  float squares = 0;
#pragma unroll 1
  for (int first = lane_id(); first < channels; first += kEach * kWarpSize) {
    RotaryRow::Pending pending[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) pending[i] = row.fetch(first + i * kWarpSize);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      squares += row.square(pending[i]);
      values[first + i * kWarpSize] = row.turned(pending[i], first + i * kWarpSize);
    }
  }
  const float factor = row.normalizer(lanes_sum<1, kWarpSize>(squares));
#pragma unroll 1
  for (int i = lane_id(); i < channels; i += kWarpSize) values[i] = row.stored(values[i] * factor);
  __syncwarp();
  if (char* target = row.target()) write_staged(row, target, values, lane_id(), kWarpSize);
}

// For rows of whole, aligned vec8s that fit a warp. A lane keeps one in registers. The code is
// short and straight, since each call fetches it from memory.
class RotaryLane {
 public:
  FK_DEVICE RotaryLane(const RotaryProblem& problem, int64_t index, int lane_bits)
      : problem_(problem),
        row_(problem, index),
        lanes_(1 << lane_bits),
        vec8_(threadIdx.x & (lanes_ - 1)) {}

  // `staged` is this thread's place in shared memory, among those of its row.
  FK_DEVICE void run(bool is_kept, float* staged) {
    const RotaryPart& part = row_.part();
    const bool is_real = kVec8 * vec8_ < part.channels();
    const auto raw = RawVec8::aligned_if(is_real, part.from.layout.format, row_.source(), vec8_);
    const auto weights =
        RawVec8::aligned_if(is_real && part.norm, part.norm.layout.format, part.norm.data, vec8_);
    row_.look_up();
    const RawVec8 cos = angles(problem_.cos), sin = angles(problem_.sin);

    Vec8 x = raw.decoded();
    float squares = 0;
#pragma unroll
    for (const float value : x.values) squares += value * value;
    const float factor = row_.normalizer(row_sum(squares));
    if (part.norm) {
      const Vec8 own = weights.decoded();
#pragma unroll
      for (int i = 0; i < kVec8; ++i) x.values[i] *= own.values[i];
    }
    x = turned(x, cos.decoded(), sin.decoded());
#pragma unroll
    for (float& value : x.values) value *= factor;

    char* target = is_kept && is_real ? row_.target() : nullptr;
    const Type format = part.to.layout.format;
    const bool is_direct = !row_.divides() && (format == Type::kBf16 || format == Type::kF16);
    if (target && is_direct) {
      store_as(target + 16 * vec8_, format == Type::kBf16 ? encode_vec8<Type::kBf16>(x.values)
                                                          : encode_vec8<Type::kF16>(x.values));
    }
    if (__all_sync(kAllLanes, is_direct)) return;

    store_as(reinterpret_cast<char*>(staged), bit_cast<Words<sizeof x>>(x));
#pragma unroll 1
    for (int i = 0; i < kVec8 && row_.divides(); ++i) staged[i] = row_.stored(staged[i]);
    __syncwarp();
    if (target && !is_direct)
      write_staged(row_, target, staged - kVec8 * vec8_, vec8_, part.channels() / kVec8);
  }

 private:
  FK_DEVICE int half() const { return row_.pairs() / kVec8; }
  FK_DEVICE bool turns() const { return vec8_ < 2 * half(); }

  // Interleaved, two lanes share a vec8 of the table.
  FK_DEVICE RawVec8 angles(const Rows& table) const {
    const int own = problem_.interleaves ? vec8_ / 2 : vec8_ - (vec8_ < half() ? 0 : half());
    return RawVec8::aligned_if(turns(), table.layout.format, row_.angles(table), own);
  }

  FK_DEVICE float row_sum(float value) const {
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const float other = __shfl_xor_sync(kAllLanes, value, step);
      value += step < lanes_ ? other : 0;
    }
    return value;
  }

  FK_DEVICE Vec8 turned(const Vec8& x, const Vec8& cos, const Vec8& sin) const {
    Vec8 result;
    if (problem_.interleaves) {
#pragma unroll
      for (int i = 0; i < kVec8; ++i) {
        const auto own = [&](const Vec8& both) {
          return pick_if(vec8_ % 2, both.values[4 + i / 2], both.values[i / 2]);
        };
        result.values[i] = x.values[i] * own(cos) + x.values[i ^ 1] * (i % 2 ? 1 : -1) * own(sin);
      }
    } else {
      const bool is_first = vec8_ < half();
#pragma unroll
      for (int i = 0; i < kVec8; ++i) {
        const float partner =
            __shfl_sync(kAllLanes, x.values[i], lane_id() + (is_first ? half() : -half()));
        result.values[i] =
            x.values[i] * cos.values[i] + (is_first ? -partner : partner) * sin.values[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kVec8; ++i)
      result.values[i] = pick_if(turns(), result.values[i], x.values[i]);
    return result;
  }

  const RotaryProblem& problem_;
  RotaryRow row_;
  const int lanes_, vec8_;
};

// Lanes past the end repeat the last row, and write nothing.
__global__ void __launch_bounds__(kCacheThreads)
    rotary_vec8(const FK_GRID_CONSTANT RotaryProblem problem) {
  __shared__ __align__(16) float staged[kCacheThreads][kVec8];
  const int lane_bits = problem.lane_bits();
  const int64_t index =
      ((int64_t(blockIdx.y) * gridDim.x + blockIdx.x) * kCacheThreads + threadIdx.x) >> lane_bits;
  RotaryLane lane(problem, fk::min(index, problem.rows() - 1), lane_bits);
  wait_for_previous_kernel();
  let_next_kernel_start();
  lane.run(index < problem.rows(), staged[threadIdx.x]);
}

}  // namespace fatattn::kernels
