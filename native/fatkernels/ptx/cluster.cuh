// The blocks of a cluster, and stores to one another's shared memory, from sm_90.
#pragma once

#include "fatkernels/ptx/tma.cuh"

namespace fk::ptx {

// Every thread calls this, after initialising any barriers that other blocks will use.
FK_DEVICE void announce_to_cluster() {
  publish_barriers();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

// Until all blocks have announced themselves. Only then may this one send to them.
FK_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

FK_DEVICE uint32_t address_in_block(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Stores 8 or 16 bytes at the same place in block `rank`, whose `barrier` counts them as landed.
// That block must wait for them before it ends.
template <class Chunk>
FK_DEVICE void send_if(bool is_wanted, int rank, const char* shared, const Chunk& chunk,
                       const Barrier& barrier) {
  const auto there = [rank](uint32_t address) { return address_in_block(rank, address); };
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

FK_DEVICE int rank_in_pair() { return blockIdx.x % 2; }

// Lets the same warp of two paired blocks swap data, again and again. Each block waits for all that
// it is sent, so neither can end too soon. Phases go 0, 1, 0 and so on.
class Mailbox {
 public:
  FK_DEVICE void init() {
    is_open_there_.init(1);
    is_full_.init(1);
  }

  // The whole warp calls these in this order, and reads its mail before it opens again.
  FK_DEVICE void open(int bytes) {
    __syncwarp();
    if (is_elected()) {
      arrive_expecting(is_full_, bytes);
      asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
                       address_in_block(rank_in_pair() ^ 1, is_open_there_.address()))
                   : "memory");
    }
    __syncwarp();
  }
  FK_DEVICE void wait_until_open(int phase) { is_open_there_.wait(phase); }
  template <class Chunk>
  FK_DEVICE void send_if(bool is_wanted, const void* shared, const Chunk& chunk) const {
    ptx::send_if(is_wanted, rank_in_pair() ^ 1, static_cast<const char*>(shared), chunk, is_full_);
  }
  FK_DEVICE void wait_until_full(int phase) { is_full_.wait(phase); }

 private:
  Barrier is_open_there_, is_full_;
};

}  // namespace fk::ptx
