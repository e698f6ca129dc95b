// Copies from global to shared memory: asynchronous from sm_80, and plain loads before it.
#pragma once

#include "fatkernels/ptx/grid.cuh"

namespace fk::ptx {

FK_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// For an object in shared memory that single lanes use. If they reach it at a constant address,
// ptxas may stop keeping any address of that memory in uniform registers.
template <class T>
FK_DEVICE T& by_register(T& shared) {
  return *static_cast<T*>(__cvta_shared_to_generic(uniform(shared_address(&shared))));
}

// start + index * stride, in one instruction. Left to itself, the compiler takes five.
template <class Byte>
FK_DEVICE Byte* stepped(Byte* start, int32_t index, int32_t stride) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(start) : "r"(index), "r"(stride));
  return start;
}

// Otherwise the compiler does that where it is first used, which may be after a wait.
template <class T>
FK_DEVICE void work_out_now(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// For data that is read once: L2 drops it first, which is worth 2 to 7% of bandwidth on Hopper.
FK_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Copies 4, 8 or 16 bytes if `is_wanted`. L2 fetches whole lines, which neighbouring heads share.
template <class Chunk>
FK_DEVICE void copy_if(bool is_wanted, char* shared, const char* global) {
  if constexpr (kArch < 80) {
    if (is_wanted) store_as(shared, __ldg(reinterpret_cast<const Chunk*>(global)));
  } else if constexpr (sizeof(Chunk) == 16) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], "
        "16; }" ::"r"(shared_address(shared)),
        "l"(global), "r"(int(is_wanted)));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], %3; }" ::
            "r"(shared_address(shared)),
        "l"(global), "r"(int(is_wanted)), "n"(sizeof(Chunk)));
  }
}

// Copies 16 bytes that are read once, to `shared` with some bits flipped, plus `offset`. Given a
// cache hint, ptxas 13.0 encodes an illegal instruction if it folds a uniform register into that
// address. So `flipped` must come from a value that it cannot know, and only Hopper gets the hint.
FK_DEVICE void stream_if(bool is_wanted, char* shared, int flipped, int offset,
                         const char* global) {
  if constexpr (kArch == 90) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p "
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B "
        "[%0], [%1], 16, %3; }" ::"r"((shared_address(shared) ^ flipped) + offset),
        "l"(global), "r"(int(is_wanted)), "l"(evict_first()));
  } else {
    copy_if<uint4>(is_wanted, shared_at((int(shared - shared_at(0)) ^ flipped) + offset), global);
  }
}

// The same from sm_90, but it stores zeros, and reads nothing, unless `is_real`. `policy` is L2's.
FK_DEVICE void stream_or_zero_if(bool is_wanted, bool is_real, char* shared, int flipped,
                                 int offset, const char* global, uint64_t policy) {
  asm volatile(
      "{ .reg .pred p, q; setp.ne.u32 p, %2, 0; setp.eq.u32 q, %3, 0; @p "
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, q, %4; }" ::"r"(
          (shared_address(shared) ^ flipped) + offset),
      "l"(global), "r"(int(is_wanted)), "r"(int(is_real)), "l"(policy));
}

// L2's usual treatment, as a policy.
FK_DEVICE uint64_t evict_normally() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// For scattered rows, from sm_80: L2 fetches no more than it must. It stores zeros, and reads
// nothing, unless `is_real`. Hopper heeds a policy for L2, and `shared` must then be as opaque as
// in stream_if.
template <int kBytes, class... Policy>
FK_DEVICE void gather_if(bool is_wanted, bool is_real, uint32_t shared, const char* global,
                         Policy... policy) {
#define FK_GATHER(how, hint, ...)                                                                \
  asm volatile("{ .reg .pred p, q; setp.ne.u32 p, %2, 0; setp.eq.u32 q, %3, 0; @p cp.async." how \
               " [%0], [%1], %4, q" hint "; }" ::"r"(shared),                                    \
               "l"(global), "r"(int(is_wanted)), "r"(int(is_real)), __VA_ARGS__)
  if constexpr (kBytes < 16) {
    FK_GATHER("ca.shared.global", "", "n"(kBytes));
  } else if constexpr (kArch == 90 && sizeof...(policy) == 1) {
    FK_GATHER("cg.shared.global.L2::cache_hint", ", %5", "n"(kBytes), "l"((policy, ...)));
  } else {
    FK_GATHER("cg.shared.global", "", "n"(kBytes));
  }
#undef FK_GATHER
}

// Copies an even count of up to 16 bytes, and fills the rest of the 16 with zeros. cp.async counts
// as reading all 16, so it is not used where they would pass `end`.
FK_DEVICE void copy16_head(char* shared, const char* global, int bytes, uint64_t end) {
  if (kArch >= 80 && reinterpret_cast<uint64_t>(global) + 16 <= end) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes));
  } else if (kArch < 80 && bytes == 16) {
    copy_if<uint4>(true, shared, global);
  } else {
    // Unrolled: a loop that only some lanes run would cost the kernel its proof of convergence.
#pragma unroll
    for (int at = 0; at < 16; at += 2) {
      const auto* half = reinterpret_cast<const uint16_t*>(global + at);
      store_as(shared + at, at < bytes ? __ldcg(half) : uint16_t{0});
    }
  }
}

FK_DEVICE void commit_copies() {
  if constexpr (kArch >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups are incomplete.
template <int kPending>
FK_DEVICE void wait_for_copies() {
  if constexpr (kArch >= 80) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

FK_DEVICE void prefetch_line_if(bool is_wanted, const char* global) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(global),
               "r"(int(is_wanted)));
}

// A load of four bytes that nothing waits for, from sm_70.
FK_DEVICE void prefetch_to_l1(const char* global) {
  if constexpr (kArch >= 70)
    asm volatile("{ .reg .b32 unused; ld.relaxed.cta.global.u32 unused, [%0]; }" ::"l"(global));
}

FK_DEVICE void prefetch_to_l2(const char* global, int bytes) {
#pragma unroll 1
  for (int offset = 0; offset < bytes; offset += 128) prefetch_line_if(true, global + offset);
}

// Loads 4, 8 or 16 bytes that this multiprocessor will not read again.
template <class Chunk>
FK_DEVICE Chunk load_once(const char* global) {
  Chunk chunk;
  uint32_t* word = chunk.word;
  if constexpr (kArch < 70) {
    chunk = load_as<Chunk>(global);
  } else if constexpr (sizeof(Chunk) == 16) {
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                 : "l"(global));
  } else if constexpr (sizeof(Chunk) == 8) {
    asm volatile("ld.global.L1::no_allocate.v2.u32 {%0,%1}, [%2];"
                 : "=r"(word[0]), "=r"(word[1])
                 : "l"(global));
  } else {
    asm volatile("ld.global.L1::no_allocate.u32 %0, [%1];" : "=r"(word[0]) : "l"(global));
  }
  return chunk;
}

// Loads 1, 2 or 4 bytes, with no branch.
template <class Bits>
FK_DEVICE uint32_t load_if(bool is_wanted, const char* global, Bits otherwise) {
  uint32_t bits = otherwise;
#define FK_LOAD_IF(type)                                                                 \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global." type " %0, [%2]; }" \
               : "+r"(bits)                                                              \
               : "r"(int(is_wanted)), "l"(global))
  if constexpr (sizeof(Bits) == 1) FK_LOAD_IF("u8");
  if constexpr (sizeof(Bits) == 2) FK_LOAD_IF("u16");
  if constexpr (sizeof(Bits) == 4) FK_LOAD_IF("u32");
#undef FK_LOAD_IF
  return bits;
}

// Loads 16 bytes, or gives zeros, with no branch.
template <class Chunk>
FK_DEVICE Chunk load_chunk_if(bool is_wanted, const char* global) {
  Chunk chunk = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.v4.u32 {%0,%1,%2,%3}, [%5]; }"
               : "+r"(chunk.word[0]), "+r"(chunk.word[1]), "+r"(chunk.word[2]), "+r"(chunk.word[3])
               : "r"(int(is_wanted)), "l"(global));
  return chunk;
}

// Loads 16 bytes that no running kernel writes, or gives `chunk`. With store_shared_if it makes a
// copy that overlaps other work, where there is no cp.async.
template <class Chunk>
FK_DEVICE Chunk fetch_if(bool is_wanted, const char* global, Chunk chunk = {}) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%5]; }"
               : "+r"(chunk.word[0]), "+r"(chunk.word[1]), "+r"(chunk.word[2]), "+r"(chunk.word[3])
               : "r"(int(is_wanted)), "l"(global));
  return chunk;
}

// Stores 2 to 16 bytes. An `if` would also skip the work that makes them, with a divergent branch.
template <class Chunk>
FK_DEVICE void store_if(bool is_wanted, char* global, const Chunk& chunk) {
  if constexpr (sizeof(Chunk) == 16) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2,%3,%4,%5}; }" ::"r"(
            int(is_wanted)),
        "l"(global), "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w));
  } else if constexpr (sizeof(Chunk) == 8) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.u32 [%1], {%2,%3}; }" ::"r"(
                     int(is_wanted)),
                 "l"(global), "r"(chunk.word[0]), "r"(chunk.word[1]));
  } else if constexpr (sizeof(Chunk) == 2) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2; }" ::"r"(int(is_wanted)),
        "l"(global), "h"(chunk));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2; }" ::"r"(int(is_wanted)),
        "l"(global), "r"(chunk.word[0]));
  }
}

// The same, for 16 bytes of shared memory.
template <class Chunk>
FK_DEVICE void store_shared_if(bool is_wanted, char* shared, const Chunk& chunk) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.shared.v4.u32 [%1], {%2,%3,%4,%5}; }" ::"r"(
          int(is_wanted)),
      "r"(shared_address(shared)), "r"(chunk.word[0]), "r"(chunk.word[1]), "r"(chunk.word[2]),
      "r"(chunk.word[3]));
}

// For memory that another kernel may still be writing: the value may be stale, but L1 is not
// left holding it.
struct UncachedLoad {
  template <class T>
  static FK_DEVICE T from(const char* address) {
    return *reinterpret_cast<const volatile T*>(address);
  }
};

}  // namespace fk::ptx
