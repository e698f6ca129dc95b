// Copies by the tensor memory accelerator, from sm_90.
#pragma once

#include "fatkernels/ptx/barrier.cuh"

namespace fk::ptx {

// True in one lane of a converged warp.
FK_DEVICE bool is_elected() {
  uint32_t is_chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(is_chosen));
  return is_chosen;
}

FK_DEVICE void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Lets TMA, and other blocks of the cluster, use the barriers that this thread has set up.
FK_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// One arrival, after which the phase also waits for this many bytes to land.
FK_DEVICE void arrive_expecting(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier.address()),
               "r"(bytes)
               : "memory");
}

// The same, without the arrival.
FK_DEVICE void expect_bytes(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared.b64 [%0], %1;" ::"r"(barrier.address()),
               "r"(bytes)
               : "memory");
}

// Copies the map's box. What lies outside the array arrives as zeros, and counts as landed. It may
// be given a policy for L2.
template <class... Policy>
FK_DEVICE void copy_box(char* shared, const void* map, int channel, int token, int head, int outer,
                        Barrier& barrier, Policy... policy) {
#define FK_COPY_BOX(how, hint, ...)                                                              \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" how \
               " [%0], [%1, {%2, %3, %4, %5}], [%6]" hint ";" ::"r"(shared_address(shared)),     \
               "l"(map), "r"(channel), "r"(token), "r"(head), "r"(outer), __VA_ARGS__            \
               : "memory")
  if constexpr (sizeof...(policy) == 1) {
    FK_COPY_BOX(".L2::cache_hint", ", %7", "r"(barrier.address()), "l"((policy, ...)));
  } else {
    FK_COPY_BOX("", "", "r"(barrier.address()));
  }
#undef FK_COPY_BOX
}

// Copies a multiple of 16 bytes, between addresses that are multiples of 16.
FK_DEVICE void copy_bytes(char* shared, const char* global, int bytes, Barrier& barrier,
                          uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(barrier.address()), "l"(policy)
      : "memory");
}

// To L2, with the same alignment.
FK_DEVICE void prefetch_bytes_if(bool is_wanted, const char* global, int bytes) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.bulk.prefetch.L2.global [%0], %1; }" ::"l"(
          global),
      "r"(bytes), "r"(int(is_wanted)));
}

// Orders ordinary accesses to shared memory against those of TMA and wgmma.
FK_DEVICE void fence_async_access() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace fk::ptx
