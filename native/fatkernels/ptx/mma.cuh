// mma.sync m16n8k16 and its fragments. For lane = 4g + t:
//   A (16 x 16)  [0] row g, k 2t..2t+1    [1] row g+8, same k    [2], [3] the same with k + 8
//   B (16 x 8)   [0] column g, k 2t..2t+1                        [1] the same with k + 8
//   C (16 x 8)   [0], [1] row g, columns 2t and 2t+1             [2], [3] the same for row g+8
#pragma once

#include "fatkernels/ptx/copy.cuh"
#include "fatkernels/ptx/math.cuh"

namespace fk::ptx {

struct alignas(16) Matrices {
  Pair pair[4];
};

struct Accumulator {
  float value[4];
};

// Keeps the compiler from moving work on these registers past this point.
FK_DEVICE void pin(Accumulator& c) {
  asm volatile(""
               : "+f"(c.value[0]), "+f"(c.value[1]), "+f"(c.value[2]), "+f"(c.value[3])::"memory");
}

FK_DEVICE int fragment_row() { return lane_id() / 4; }
FK_DEVICE int fragment_column() { return lane_id() % 4; }

// Whether this architecture multiplies in the type.
template <bool kIsBf16>
constexpr bool kHasMma = !kIsBf16 || kArch >= 80;

// Half of the sum over k, which is the most that Turing takes at once.
FK_DEVICE void mma_half(Accumulator& c, Pair upper, Pair lower, Pair b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
      "{%0,%1,%2,%3};"
      : "+f"(c.value[0]), "+f"(c.value[1]), "+f"(c.value[2]), "+f"(c.value[3])
      : "r"(upper), "r"(lower), "r"(b));
}

template <bool kIsBf16>
FK_DEVICE void mma(Accumulator& c, const Matrices& a, Pair b0, Pair b1) {
#define FK_MMA(type)                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                   \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"             \
      : "+f"(c.value[0]), "+f"(c.value[1]), "+f"(c.value[2]), "+f"(c.value[3]) \
      : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "r"(b0), "r"(b1))
  if constexpr (kIsBf16) {
    FK_MMA("bf16");
  } else if constexpr (kArch >= 80) {
    FK_MMA("f16");
  } else {
    mma_half(c, a.pair[0], a.pair[1], b0);
    mma_half(c, a.pair[2], a.pair[3], b1);
  }
#undef FK_MMA
}

// Two products side by side, into c[0] and c[1].
template <bool kIsBf16>
FK_DEVICE void mma_wide(Accumulator* c, const Matrices& a, const Matrices& b) {
  mma<kIsBf16>(c[0], a, b.pair[0], b.pair[1]);
  mma<kIsBf16>(c[1], a, b.pair[2], b.pair[3]);
}

// A thread's two elements of an 8 x 8 matrix of fp32: row g, columns 2t and 2t+1.
using Block = float2;

// c += [top; bottom] y^T, in tf32: the low 13 bits of every operand are ignored. The instruction's
// own order of k is permuted alike in both operands, so that they are laid out as C is.
FK_DEVICE void mma_tf32(Accumulator& c, Block top, Block bottom, Block y) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c.value[0]), "+f"(c.value[1]), "+f"(c.value[2]), "+f"(c.value[3])
      : "r"(__float_as_uint(top.x)), "r"(__float_as_uint(bottom.x)), "r"(__float_as_uint(top.y)),
        "r"(__float_as_uint(bottom.y)), "r"(__float_as_uint(y.x)), "r"(__float_as_uint(y.y)));
}

// Scaling by this, half of tf32's mean step, takes the bias out of ignoring those bits.
constexpr float kTf32Unbias = 1.00035f;

// What tf32 ignores.
FK_DEVICE Block tf32_remainder(Block x) {
  const auto rest = [](float v) { return v - __uint_as_float(__float_as_uint(v) & 0xffffe000); };
  return {rest(x.x), rest(x.y)};
}

FK_DEVICE Block upper_block(const Accumulator& c) { return {c.value[0], c.value[1]}; }
FK_DEVICE Block lower_block(const Accumulator& c) { return {c.value[2], c.value[3]}; }

// Four 8 x 8 matrices. Lanes 8i to 8i + 7 give the addresses of the rows of matrix i.
FK_DEVICE Matrices load_matrices(const char* row) {
  Matrices m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.pair[0]), "=r"(m.pair[1]), "=r"(m.pair[2]), "=r"(m.pair[3])
               : "r"(shared_address(row)));
  return m;
}

FK_DEVICE Matrices load_matrices_transposed(const char* row) {
  Matrices m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.pair[0]), "=r"(m.pair[1]), "=r"(m.pair[2]), "=r"(m.pair[3])
               : "r"(shared_address(row)));
  return m;
}

// From sm_90.
FK_DEVICE void store_matrices(char* row, const Matrices& m) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(shared_address(row)),
      "r"(m.pair[0]), "r"(m.pair[1]), "r"(m.pair[2]), "r"(m.pair[3])
      : "memory");
}

FK_DEVICE Pair transposed(Pair matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

}  // namespace fk::ptx
