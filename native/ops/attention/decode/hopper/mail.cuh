// Passes partial results between blocks through the workspace, with no fence and no counter: each
// word travels beside a tag, and the reader waits for the tags and then wipes them. That is one
// trip through L2, where a counter takes three.
#pragma once

#include "fatkernels/ptx/copy.cuh"

namespace fatattn::kernels::hopper {

using namespace fk::ptx;

// Two words. Each half is stored atomically, so it arrives with its tag.
struct Packet {
  // NaNs in every float type. The workspace may hold anything; it equals both by a chance of 2^-64.
  static constexpr uint32_t kFirstTag = 0xffd77fb5, kSecondTag = 0x7fe9ffa3;

  uint32_t word[4] = {0, kFirstTag, 0, kSecondTag};

  FK_DEVICE bool has_arrived() const { return word[1] == kFirstTag && word[3] == kSecondTag; }

  FK_DEVICE void load_if(bool is_wanted, const char* global) {
    asm volatile(
        "{ .reg .pred p; .reg .b64 a, b; setp.ne.u32 p, %4, 0; mov.b64 a, {%0,%1}; "
        "mov.b64 b, {%2,%3}; @p ld.relaxed.gpu.global.v2.b64 {a,b}, [%5]; "
        "mov.b64 {%0,%1}, a; mov.b64 {%2,%3}, b; }"
        : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3])
        : "r"(int(is_wanted)), "l"(global));
  }

  static FK_DEVICE void store_if(bool is_wanted, char* global, float first, float second) {
    asm volatile(
        "{ .reg .pred p; .reg .b64 a, b; setp.ne.u32 p, %0, 0; mov.b64 a, {%2,%3}; "
        "mov.b64 b, {%4,%5}; @p st.relaxed.gpu.global.v2.b64 [%1], {a,b}; }" ::"r"(int(is_wanted)),
        "l"(global), "r"(__float_as_uint(first)), "r"(kFirstTag), "r"(__float_as_uint(second)),
        "r"(kSecondTag));
  }
};

// Four floats that are to reach `offset` of the reader's inbox.
FK_DEVICE void post_if(bool is_wanted, char* mailbox, int offset, const float (&values)[4]) {
  Packet::store_if(is_wanted, mailbox + 2 * offset, values[0], values[1]);
  Packet::store_if(is_wanted, mailbox + 2 * offset + sizeof(Packet), values[2], values[3]);
}

// The block waits for `bytes` of floats, and leaves them at the start of its shared memory.
template <int kBatch>
FK_DEVICE void collect(char* mailbox, int bytes) {
  const int lane_offset = 8 * fresh_lane_id(), step = 8 * blockDim.x;
#pragma unroll 1
  for (int first = 8 * kWarpSize * fresh_warp_id(); first < bytes; first += kBatch * step) {
    const auto offset = [&](int i) { return first + lane_offset + i * step; };
    Packet packets[kBatch];
    bool is_whole;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        packets[i].load_if(offset(i) < bytes, stepped(mailbox, offset(i), 2));
      is_whole = true;
#pragma unroll
      for (const Packet& packet : packets) is_whole &= packet.has_arrived();
    } while (!__all_sync(kAllLanes, is_whole));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t* word = packets[i].word;
      if (offset(i) < bytes) store_as(shared_at(offset(i)), Words<8>{{word[0], word[2]}});
      store_if(offset(i) < bytes, stepped(mailbox, offset(i), 2), uint4{});
    }
  }
}

}  // namespace fatattn::kernels::hopper
