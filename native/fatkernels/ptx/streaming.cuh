// Loads and stores of 8 or 16 bytes that are used once. Hopper heeds a policy for L2.
#pragma once

#include "fatkernels/ptx/copy.cuh"

namespace fk::ptx {

// Or zeros, with no branch.
template <class Chunk>
FK_DEVICE Chunk load_once_if(bool is_wanted, const char* global, uint64_t policy) {
  Chunk chunk = {};
  uint32_t* word = chunk.word;
  if constexpr (kArch != 90) {
    if (is_wanted) chunk = load_once<Chunk>(global);
  } else if constexpr (sizeof(Chunk) == 16) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.L1::no_allocate.L2::cache_hint.v4.u32 "
        "{%0,%1,%2,%3}, [%5], %6; }"
        : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3])
        : "r"(int(is_wanted)), "l"(global), "l"(policy));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.L1::no_allocate.L2::cache_hint.v2.u32 "
        "{%0,%1}, [%3], %4; }"
        : "+r"(word[0]), "+r"(word[1])
        : "r"(int(is_wanted)), "l"(global), "l"(policy));
  }
  return chunk;
}

template <class Chunk>
FK_DEVICE void store_once_if(bool is_wanted, char* global, const Chunk& chunk, uint64_t policy) {
  const uint32_t* word = chunk.word;
  if constexpr (kArch != 90) {
    if (is_wanted) store_as(global, chunk);
  } else if constexpr (sizeof(Chunk) == 16) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.L2::cache_hint.v4.u32 [%1], "
        "{%3,%4,%5,%6}, %2; }" ::"r"(int(is_wanted)),
        "l"(global), "l"(policy), "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.L2::cache_hint.v2.u32 [%1], {%3,%4}, "
        "%2; }" ::"r"(int(is_wanted)),
        "l"(global), "l"(policy), "r"(word[0]), "r"(word[1]));
  }
}

}  // namespace fk::ptx
