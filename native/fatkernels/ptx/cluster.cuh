// The blocks of a cluster, and stores to one another's shared memory, from sm_90.
#pragma once

#include "fatkernels/ptx/barrier.cuh"

namespace fk::ptx {

// Every thread calls this, after initialising any barriers that other blocks will use.
FK_DEVICE void announce_to_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::
                   : "memory");
}

// Until all blocks have announced themselves. Only then may this one send to them.
FK_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Stores 8 or 16 bytes at the same place in block `rank`, whose `barrier` counts them as landed.
// That block must wait for them before it ends.
template <class Chunk>
FK_DEVICE void send_if(bool is_wanted, int rank, const char* shared, const Chunk& chunk,
                       const Barrier& barrier) {
  const auto there = [rank](uint32_t address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  };
  uint32_t word[4] = {};
  memcpy(word, &chunk, sizeof(Chunk));
#define FK_SEND(vector, words)                                                            \
  asm volatile(                                                                           \
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p "                                         \
      "st.async.shared::cluster.mbarrier::complete_tx::bytes." vector ".b32 [%1], " words \
      ", [%2]; }" ::"r"(int(is_wanted)),                                                  \
      "r"(there(shared_address(shared))), "r"(there(barrier.address())), "r"(word[0]),    \
      "r"(word[1]), "r"(word[2]), "r"(word[3])                                            \
      : "memory")
  if constexpr (sizeof(Chunk) == 8) FK_SEND("v2", "{%3,%4}");
  if constexpr (sizeof(Chunk) == 16) FK_SEND("v4", "{%3,%4,%5,%6}");
#undef FK_SEND
}

}  // namespace fk::ptx
