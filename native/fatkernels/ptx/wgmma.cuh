// Warpgroup matrix products (sm_90a). Four warps multiply 64 rows; each warp's 16 are laid out in
// registers as mma.cuh describes.
#pragma once

#include "fatkernels/ptx/tile.cuh"

namespace fatattn::device {

constexpr int kWarpgroupWarps = 4, kWarpgroupThreads = 128, kWarpgroupRows = 64;

// Names an operand in a SharedTile, which must start at a multiple of 1024 bytes.
struct Descriptor {
  uint32_t low;
  uint32_t high = 0x4000'0040;  // eight rows take 1024 bytes, under the 128-byte swizzle

  // For a sum over the 16 channels from 16 * step.
  template <int kRows>
  static FATATTN_DEVICE Descriptor over_channels(SharedTile<kRows> tile, int step) {
    return {shared_address(tile.data) / 16 + (1 << 16) + step / 4 * (tile.kSlabBytes / 16) +
            step % 4 * 2};
  }

  // For a sum over the 16 rows from 16 * step.
  template <int kRows>
  static FATATTN_DEVICE Descriptor over_rows(SharedTile<kRows> tile, int step) {
    return {shared_address(tile.data) / 16 + (tile.kSlabBytes / 16 << 16) + step * 128};
  }

  // For 64 rows of 16 channels that are not swizzled: every row's first octet, and then every
  // second.
  static FATATTN_DEVICE Descriptor of_octets(const char* data) {
    return {shared_address(data) / 16 + (64 << 16), 8};
  }

  FATATTN_DEVICE uint64_t bits() const { return uint64_t{high} << 32 | low; }
};

// clang-format off
#define FATATTN_SUMS_24 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11" \
  ", %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23"
#define FATATTN_SUMS_32 FATATTN_SUMS_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FATATTN_SUMS_40 FATATTN_SUMS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FATATTN_SUMS_64 FATATTN_SUMS_40 \
  ", %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51" \
  ", %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FATATTN_SUMS_128 FATATTN_SUMS_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75" \
  ", %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87" \
  ", %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99" \
  ", %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123" \
  ", %124, %125, %126, %127"
// clang-format on
#define FATATTN_BIND_1(i) \
  "+f"(c[i].value[0]), "+f"(c[i].value[1]), "+f"(c[i].value[2]), "+f"(c[i].value[3])
#define FATATTN_BIND_2(i) FATATTN_BIND_1(i), FATATTN_BIND_1(i + 1)
#define FATATTN_BIND_8(i) \
  FATATTN_BIND_2(i), FATATTN_BIND_2(i + 2), FATATTN_BIND_2(i + 4), FATATTN_BIND_2(i + 6)
#define FATATTN_BIND_24 FATATTN_BIND_2(0), FATATTN_BIND_2(2), FATATTN_BIND_2(4)
#define FATATTN_BIND_32 FATATTN_BIND_8(0)
#define FATATTN_BIND_40 FATATTN_BIND_32, FATATTN_BIND_2(8)
#define FATATTN_BIND_64 FATATTN_BIND_32, FATATTN_BIND_8(8)
#define FATATTN_BIND_128 FATATTN_BIND_64, FATATTN_BIND_8(16), FATATTN_BIND_8(24)

// `sums` is the count of accumulators, and b, adds, turned and a0-a3 are the operands after them.
#define FATATTN_WGMMA_OF(type, n, sums, b_at, adds, turned, a0, a1, a2, a3)                      \
  if constexpr (std::is_same_v<A, Matrices>) {                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                 \
                 " {" FATATTN_SUMS_##sums "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_at \
                                          ", %" #adds ", 1, 1, %" #turned ";"                    \
                 : FATATTN_BIND_##sums                                                           \
                 : "l"(b.bits()), "n"(int(kAdds)), "n"(int(kOverRows)), "r"(a.pair[0]),          \
                   "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]));                              \
  } else {                                                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                 \
                 " {" FATATTN_SUMS_##sums "}, %" #a0 ", %" #b_at ", %" #adds                     \
                                          ", 1, 1, 0, %" #turned ";"                             \
                 : FATATTN_BIND_##sums                                                           \
                 : "l"(b.bits()), "n"(int(kAdds)), "n"(int(kOverRows)), "l"(a.bits()));          \
  }
#define FATATTN_WGMMA(n, ...)                 \
  if constexpr (8 * kTiles == n && kIsBf16) { \
    FATATTN_WGMMA_OF("bf16", n, __VA_ARGS__)  \
  } else if constexpr (8 * kTiles == n) {     \
    FATATTN_WGMMA_OF("f16", n, __VA_ARGS__)   \
  }

// Starts c = a b, or with kAdds, c += a b. `a` is Matrices, or a Descriptor over channels.
template <bool kIsBf16, bool kAdds, bool kOverRows, int kTiles, class A>
FATATTN_DEVICE void wgmma(Accumulator (&c)[kTiles], const A& a, Descriptor b) {
  static_assert(kTiles == 6 || kTiles == 8 || kTiles == 10 || kTiles == 16 || kTiles == 32);
  FATATTN_WGMMA(48, 24, 24, 25, 26, 27, 28, 29, 30)
  FATATTN_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38)
  FATATTN_WGMMA(80, 40, 40, 41, 42, 43, 44, 45, 46)
  FATATTN_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70)
  FATATTN_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134)
}

// Needed before products whose registers other instructions have touched.
FATATTN_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

FATATTN_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending committed groups are incomplete; `c` belongs to one that is not.
template <int kPending, int kTiles>
FATATTN_DEVICE void wait_for_products(Accumulator (&c)[kTiles]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
  for (Accumulator& each : c) pin(each);
}

// A whole warpgroup gives up registers, or waits for those that another gave up.
template <int kCount>
FATATTN_DEVICE void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
FATATTN_DEVICE void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace fatattn::device
