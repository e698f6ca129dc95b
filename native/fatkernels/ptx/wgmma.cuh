// Warpgroup matrix products (sm_90a). Four warps multiply 64 rows; each warp's 16 are laid out in
// registers as mma.cuh describes.
#pragma once

#include "fatkernels/ptx/tile.cuh"

namespace fk::ptx {

using fk::kWarpgroupThreads;
constexpr int kWarpgroupWarps = 4, kWarpgroupRows = 64;

// Names an operand in a SharedTile, which must start at a multiple of 1024 bytes.
struct Descriptor {
  uint32_t low;
  uint32_t high = 0x4000'0040;  // eight rows take 1024 bytes, under the 128-byte swizzle

  // In a cluster, the high bits of an address are the block's rank.
  static FK_DEVICE uint32_t start_of(const char* data) {
    return shared_address(shared_at(0)) % (1 << 18) / 16 + uint32_t(data - shared_at(0)) / 16;
  }

  // For a sum over the 16 channels from 16 * step.
  template <int kRows>
  static FK_DEVICE Descriptor over_channels(SharedTile<kRows> tile, int step) {
    return {start_of(tile.data) + (1 << 16) + step / 4 * (tile.kSlabBytes / 16) + step % 4 * 2};
  }

  // For a sum over the 16 rows from 16 * step.
  template <int kRows>
  static FK_DEVICE Descriptor over_rows(SharedTile<kRows> tile, int step) {
    return {start_of(tile.data) + (tile.kSlabBytes / 16 << 16) + step * 128};
  }

  // For 64 rows of 16 channels that are not swizzled: every row's first vec8, and then every
  // second.
  static FK_DEVICE Descriptor of_vec8s(const char* data) {
    return {start_of(data) + (64 << 16), 8};
  }

  FK_DEVICE uint64_t bits() const { return uint64_t{high} << 32 | low; }
};

// clang-format off
#define FK_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FK_SUMS_24 FK_SUMS_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FK_SUMS_32 FK_SUMS_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FK_SUMS_40 FK_SUMS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FK_SUMS_48 FK_SUMS_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FK_SUMS_64 FK_SUMS_48 ", %48, %49, %50, %51" \
  ", %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FK_SUMS_128 FK_SUMS_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75" \
  ", %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87" \
  ", %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99" \
  ", %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123" \
  ", %124, %125, %126, %127"
// clang-format on
#define FK_BIND_1(i) \
  "+f"(c[i].value[0]), "+f"(c[i].value[1]), "+f"(c[i].value[2]), "+f"(c[i].value[3])
#define FK_BIND_2(i) FK_BIND_1(i), FK_BIND_1(i + 1)
#define FK_BIND_8(i) FK_BIND_2(i), FK_BIND_2(i + 2), FK_BIND_2(i + 4), FK_BIND_2(i + 6)
#define FK_BIND_16 FK_BIND_2(0), FK_BIND_2(2)
#define FK_BIND_24 FK_BIND_16, FK_BIND_2(4)
#define FK_BIND_32 FK_BIND_8(0)
#define FK_BIND_40 FK_BIND_32, FK_BIND_2(8)
#define FK_BIND_48 FK_BIND_40, FK_BIND_2(10)
#define FK_BIND_64 FK_BIND_32, FK_BIND_8(8)
#define FK_BIND_128 FK_BIND_64, FK_BIND_8(16), FK_BIND_8(24)

// `sums` is the count of accumulators, and b, adds, turned and a0-a3 are the operands after them.
#define FK_WGMMA_OF(type, n, sums, b_at, adds, turned, a0, a1, a2, a3)                             \
  if constexpr (std::is_same_v<A, Matrices>) {                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                   \
                 " {" FK_SUMS_##sums "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_at        \
                                     ", %" #adds ", 1, 1, %" #turned ";"                           \
                 : FK_BIND_##sums                                                                  \
                 : "l"(b.bits()), "n"(int(kAdds)), "n"(int(kOverRows)), "r"(a.pair[0]),            \
                   "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]));                                \
  } else {                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                   \
                 " {" FK_SUMS_##sums "}, %" #a0 ", %" #b_at ", %" #adds ", 1, 1, 0, %" #turned ";" \
                 : FK_BIND_##sums                                                                  \
                 : "l"(b.bits()), "n"(int(kAdds)), "n"(int(kOverRows)), "l"(a.bits()));            \
  }
#define FK_WGMMA(n, ...)                      \
  if constexpr (8 * kTiles == n && kIsBf16) { \
    FK_WGMMA_OF("bf16", n, __VA_ARGS__)       \
  } else if constexpr (8 * kTiles == n) {     \
    FK_WGMMA_OF("f16", n, __VA_ARGS__)        \
  }

// Starts c = a b, or with kAdds, c += a b. `a` is Matrices, or a Descriptor over channels.
template <bool kIsBf16, bool kAdds, bool kOverRows, int kTiles, class A>
FK_DEVICE void wgmma(Accumulator (&c)[kTiles], const A& a, Descriptor b) {
  static_assert((kTiles >= 4 && kTiles <= 12 && kTiles % 2 == 0) || kTiles == 16 || kTiles == 32);
  FK_WGMMA(32, 16, 16, 17, 18, 19, 20, 21, 22)
  FK_WGMMA(48, 24, 24, 25, 26, 27, 28, 29, 30)
  FK_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38)
  FK_WGMMA(80, 40, 40, 41, 42, 43, 44, 45, 46)
  FK_WGMMA(96, 48, 48, 49, 50, 51, 52, 53, 54)
  FK_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70)
  FK_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134)
}

// The same for e4m3, over 32 channels, which lie in the bytes of 16 channels of 16 bits. It keeps
// about 14 bits of its sums.
template <bool kAdds, int kTiles>
FK_DEVICE void wgmma_e4m3(Accumulator (&c)[kTiles], const Matrices& a, Descriptor b) {
  static_assert(kTiles == 4 || kTiles == 8);
#define FK_WGMMA_E4M3(n, sums, operands)                                                        \
  if constexpr (8 * kTiles == n)                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" FK_SUMS_##sums      \
               "}, " operands ", 1, 1;"                                                         \
               : FK_BIND_##sums                                                                 \
               : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "l"(b.bits()), \
                 "n"(int(kAdds)))
  FK_WGMMA_E4M3(32, 16, "{%16, %17, %18, %19}, %20, %21");
  FK_WGMMA_E4M3(64, 32, "{%32, %33, %34, %35}, %36, %37");
#undef FK_WGMMA_E4M3
}

// The same for tf32, over 8 channels, which lie in the bytes of 16 channels of 16 bits. `a` is
// (g, t), (g + 8, t), (g, t + 4) and (g + 8, t + 4).
template <bool kAdds>
FK_DEVICE void wgmma_tf32(Accumulator (&c)[4], const Matrices& a, Descriptor b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n32k8.f32.tf32.tf32 {" FK_SUMS_16
               "}, {%16, %17, %18, %19}, %20, %21, 1, 1;"
               : FK_BIND_16
               : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "l"(b.bits()),
                 "n"(int(kAdds)));
}

// Starts c += a b, over the 16 rows of `b` from 16 * step. One instruction takes 256 channels at
// most.
template <bool kIsBf16, int kTiles, int kRows>
FK_DEVICE void wgmma_over_rows(Accumulator (&c)[kTiles], const Matrices& a, SharedTile<kRows> b,
                               int step) {
  constexpr int kFirst = kTiles > 32 ? 32 : kTiles;
  wgmma<kIsBf16, true, true>(reinterpret_cast<Accumulator(&)[kFirst]>(c), a,
                             Descriptor::over_rows(b, step));
  if constexpr (kTiles > kFirst) {
    b.data += 4 * b.kSlabBytes;
    wgmma_over_rows<kIsBf16>(reinterpret_cast<Accumulator(&)[kTiles - kFirst]>(c[kFirst]), a, b,
                             step);
  }
}

// Needed before products whose registers other instructions have touched.
FK_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

FK_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending committed groups are incomplete.
template <int kPending>
FK_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The same, where `c` belongs to a group that is then complete.
template <int kPending, int kTiles>
FK_DEVICE void wait_for_products(Accumulator (&c)[kTiles]) {
  wait_for_products<kPending>();
#pragma unroll
  for (Accumulator& each : c) pin(each);
}

// A whole warpgroup gives up registers, or waits for those that another gave up.
template <int kCount>
FK_DEVICE void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
FK_DEVICE void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace fk::ptx
