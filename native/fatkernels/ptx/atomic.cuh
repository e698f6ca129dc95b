// Atomic access to a word of global memory, among the blocks of one GPU. Before sm_70 the orderings
// are full fences.
#pragma once

#include "fatkernels/ptx/grid.cuh"

namespace fk::ptx {

FK_DEVICE unsigned long long* as_atomic(uint64_t* word) {
  __builtin_assume(__isGlobal(word));  // or each atomic comes with a loop for shared memory
  return reinterpret_cast<unsigned long long*>(word);
}

FK_DEVICE uint64_t load_relaxed(const uint64_t* word) {
  return *static_cast<const volatile uint64_t*>(word);
}

FK_DEVICE void compare_and_swap(uint64_t* word, uint64_t expected, uint64_t desired) {
  atomicCAS(as_atomic(word), expected, desired);
}

// As a read-modify-write, so that a reader of the zero still acquires what earlier writers
// released.
FK_DEVICE void clear(uint64_t* word) { atomicAnd(as_atomic(word), 0); }

FK_DEVICE uint64_t load_and_acquire(const uint64_t* word) {
  uint64_t value;
  if constexpr (kArch >= 70) {
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  } else {
    value = load_relaxed(word);
    __threadfence();
  }
  return value;
}

// Releases this block's earlier writes, acquires those of earlier adders, and gives the old value.
FK_DEVICE uint64_t add_and_order(uint64_t* word, uint64_t amount) {
  uint64_t before;
  if constexpr (kArch >= 70) {
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
                 : "=l"(before)
                 : "l"(word), "l"(amount)
                 : "memory");
  } else {
    __threadfence();
    before = atomicAdd(as_atomic(word), amount);
    __threadfence();
  }
  return before;
}

FK_DEVICE uint64_t or_and_acquire(uint64_t* word, uint64_t bits) {
  const uint64_t before = atomicOr(as_atomic(word), bits);
  __threadfence();
  return before;
}

}  // namespace fk::ptx
