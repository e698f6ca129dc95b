// A thread's place in the grid, and a grid's place in its stream.
#pragma once

#include "fatkernels/ptx/portable.h"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 700
#define FK_GRID_CONSTANT __grid_constant__
#else
#define FK_GRID_CONSTANT
#endif

namespace fk::ptx {

#ifdef __CUDA_ARCH__
constexpr int kArch = __CUDA_ARCH__ / 10;
#else
constexpr int kArch = 0;
#endif

constexpr unsigned kAllLanes = 0xffffffff;

FK_DEVICE int lane_id() { return threadIdx.x % kWarpSize; }

// The same, read anew: what is computed from it is not hoisted out of a loop, into scarce
// registers.
FK_DEVICE int fresh_lane_id() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % kWarpSize;
}

// Tells the compiler that every lane holds the same value, so that branches on it stay cheap.
FK_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

FK_DEVICE int warp_id() { return uniform(threadIdx.x / kWarpSize); }

FK_DEVICE unsigned fresh_thread_id() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

FK_DEVICE unsigned fresh_thread_count() {
  unsigned threads;
  asm volatile("mov.u32 %0, %%ntid.x;" : "=r"(threads));
  return threads;
}

FK_DEVICE int fresh_warp_id() { return uniform(fresh_thread_id() / kWarpSize); }

FK_DEVICE int warp_count() { return blockDim.x / kWarpSize; }

// A block-wide barrier that also says whether any thread brought `true`.
FK_DEVICE bool sync_and_any(bool value) { return uniform(__syncthreads_or(value)); }

// Dynamic shared memory, by byte offset.
FK_DEVICE char* shared_at(int offset) {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return dynamic_shared + offset;
}

// From sm_90 a kernel may start while the one before it still runs. Every kernel must call this
// before it relies on memory or writes to it.
FK_DEVICE void wait_for_previous_kernel() {
  if constexpr (kArch >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

FK_DEVICE void let_next_kernel_start() {
  if constexpr (kArch >= 90) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// By the clock, because nanosleep may take twice as long as it is asked to.
FK_DEVICE void sleep_for(int cycles) {
  const uint32_t start = clock();
  if constexpr (kArch >= 70)
    while (uniform(int(uint32_t(clock()) - start) < cycles)) asm volatile("nanosleep.u32 100;");
}

// Over lanes whose numbers differ only in the bits from kFirst up to, but not including, kEnd.
template <int kFirst, int kEnd>
FK_DEVICE float lanes_max(float value) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

template <int kFirst, int kEnd>
FK_DEVICE float lanes_sum(float value) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

// Sums each value over the warp, in far fewer shuffles than one by one. Lanes get them in order:
// lane i gets the sum of values[i * kCount / 32].
template <int kCount>
FK_DEVICE float lanes_sum_each(float (&values)[kCount]) {
#pragma unroll
  for (int half = kCount / 2; half > 0; half /= 2) {
    const int bit = half * kWarpSize / kCount;
    const bool is_upper = lane_id() & bit;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (i >= half) continue;
      const float lower = values[i], upper = values[i + half];
      values[i] =
          (is_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, bit);
    }
  }
  return lanes_sum<1, kWarpSize / kCount>(values[0]);
}

FK_DEVICE uint32_t lanes_or(uint32_t bits) {
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) bits |= __shfl_xor_sync(kAllLanes, bits, bit);
  return bits;
}

FK_DEVICE uint32_t lanes_total(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
  for (int bit = 1; bit < kWarpSize; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
#endif
}

FK_DEVICE uint32_t lanes_greatest(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  for (int bit = 1; bit < kWarpSize; bit *= 2)
    value = fk::max(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
#endif
}

template <class Number>
FK_DEVICE Number lanes_prefix_sum(Number value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Number before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += before;
  }
  return value;
}

}  // namespace fk::ptx
