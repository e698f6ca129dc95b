// Copies from global to shared memory: asynchronous from sm_80, and plain loads before it.
#pragma once

#include "device/grid.cuh"

namespace fatattn::device {

FATATTN_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// These carry no L2::cache_hint: given one, ptxas 13.0 encodes an illegal instruction whenever it
// folds a uniform register into the shared address.

// Copies 16 bytes if `is_present`, and otherwise writes zeros and reads nothing.
FATATTN_DEVICE void copy16(char* shared, const char* global, bool is_present) {
  if constexpr (kArch >= 80) {
    asm volatile(
        "{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
        "cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(
            shared_address(shared)),
        "l"(global), "r"(int(is_present)));
  } else {
    store_as(shared, is_present ? __ldg(reinterpret_cast<const uint4*>(global)) : uint4{});
  }
}

// Copies an even count of up to 16 bytes, and fills the rest of the 16 with zeros.
FATATTN_DEVICE void copy16_head(char* shared, const char* global, int bytes) {
  if constexpr (kArch >= 80) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                     shared_address(shared)),
                 "l"(global), "r"(bytes));
  } else if (bytes == 16) {
    copy16(shared, global, true);
  } else {
    const auto* halves = reinterpret_cast<const uint16_t*>(global);
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < 7; ++i) {
      if (2 * i < bytes) words[i / 2] |= uint32_t(__ldg(halves + i)) << (i % 2 * 16);
    }
    store_as(shared, uint4{words[0], words[1], words[2], words[3]});
  }
}

FATATTN_DEVICE void copy8(char* shared, const char* global, bool is_present) {
  if constexpr (kArch >= 80) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(is_present ? 8 : 0));
  } else {
    store_as(shared, is_present ? __ldg(reinterpret_cast<const uint2*>(global)) : uint2{});
  }
}

FATATTN_DEVICE void commit_copies() {
  if constexpr (kArch >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `pending` (0 to 3) of this thread's committed groups are incomplete.
FATATTN_DEVICE void wait_for_copies(int pending) {
  if constexpr (kArch >= 80) {
    asm volatile(
        "{ .reg .pred p0, p1, p2;\n"
        "setp.eq.u32 p0, %0, 0; setp.eq.u32 p1, %0, 1; setp.eq.u32 p2, %0, 2;\n"
        "cp.async.wait_group 3; @p2 cp.async.wait_group 2;\n"
        "@p1 cp.async.wait_group 1; @p0 cp.async.wait_group 0; }" ::"r"(pending)
        : "memory");
  }
}

FATATTN_DEVICE void prefetch_to_l2(const char* global, int bytes) {
#pragma unroll 1
  for (int offset = 0; offset < bytes; offset += 128) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(global + offset));
  }
}

FATATTN_DEVICE void prefetch_to_l1(const char* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

// For memory that another kernel may still be writing: the value may be stale, but L1 is not
// left holding it.
struct UncachedLoad {
  template <class T>
  static FATATTN_DEVICE T from(const char* address) {
    return *reinterpret_cast<const volatile T*>(address);
  }
};

}  // namespace fatattn::device
