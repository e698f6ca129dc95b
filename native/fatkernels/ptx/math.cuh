// Arithmetic that maps to single instructions.
#pragma once

#include "fatkernels/ptx/grid.cuh"
#include "fatkernels/ptx/numbers.h"

namespace fk::ptx {

constexpr float kLog2e = 1.44269504f;

FK_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FK_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2e); }

FK_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FK_DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// To 2^-11 of the result.
FK_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

FK_DEVICE float power_of_two(int exponent) { return __int_as_float((127 + exponent) << 23); }

// The power of two that brings a magnitude to [2^13, 2^14).
FK_DEVICE int fp16_shift(float magnitude) {
  return fk::min(140 - (__float_as_int(magnitude) >> 23), 60);
}

// As one instruction. The compiler would turn a chain of `?:` into an array in local memory.
FK_DEVICE float pick_if(bool condition, float chosen, float otherwise) {
  asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; selp.f32 %0, %1, %0, p; }"
      : "+f"(otherwise)
      : "f"(chosen), "r"(int(condition)));
  return otherwise;
}

// Two 16-bit floats in a register; the first is in the low half.
using Pair = uint32_t;

FK_DEVICE Pair pair_of(uint16_t first, uint16_t second) {
  Pair pair;
  asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(first), "h"(second));
  return pair;
}

FK_DEVICE Pair pack_f16(float first, float second) {
  if constexpr (kArch < 80) return pair_of(to_f16(first), to_f16(second));
  Pair pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

FK_DEVICE Pair pack_bf16(float first, float second) {
  if constexpr (kArch < 80) return pair_of(to_bf16(first), to_bf16(second));
  Pair pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

template <bool kIsBf16>
FK_DEVICE Pair pack(float first, float second) {
  return kIsBf16 ? pack_bf16(first, second) : pack_f16(first, second);
}

template <bool kIsBf16>
FK_DEVICE float2 unpack(Pair pair) {
  if constexpr (kIsBf16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  return {from_f16(uint16_t(pair)), from_f16(uint16_t(pair >> 16))};
}

// Some words of pairs, from the other 16-bit type.
template <bool kToBf16, class Chunk>
FK_DEVICE Chunk repacked(Chunk chunk) {
#pragma unroll
  for (Pair& pair : chunk.word) {
    const float2 values = unpack<!kToBf16>(pair);
    pair = pack<kToBf16>(values.x, values.y);
  }
  return chunk;
}

// What pack_bf16 rounded away.
FK_DEVICE Pair pack_bf16_remainder(float first, float second, Pair rounded) {
  return pack_bf16(first - __uint_as_float(rounded << 16),
                   second - __uint_as_float(rounded & 0xffff0000));
}

// One half of a pair, twice. The instruction that uses it does that for nothing.
FK_DEVICE Pair doubled(Pair pair, int half) {
  if (half) asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h}; }" : "+r"(pair));
  if (!half) asm("{ .reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l}; }" : "+r"(pair));
  return pair;
}

FK_DEVICE Pair f16_mul(Pair a, Pair b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

FK_DEVICE Pair f16_fma(Pair a, Pair b, Pair c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// From sm_80. `greatest` must not be negative.
FK_DEVICE Pair bf16_max_magnitude(Pair greatest, Pair x) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(greatest) : "r"(x & 0x7fff7fff));
  return greatest;
}

// From sm_90.
FK_DEVICE Pair bf16_mul(Pair a, Pair b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// NaN wins.
FK_DEVICE Pair f16_max(Pair a, Pair b) {
  asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// (bits & mask) | fill, in one instruction.
FK_DEVICE uint32_t mask_and_fill(uint32_t bits, uint32_t mask, uint32_t fill) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(fill));
  return bits;
}

// (bits & mask) ^ flip, in one instruction.
FK_DEVICE uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flip));
  return bits;
}

// Each hex digit of the selector, from the right, picks a byte: 0-3 of `low` or 4-7 of `high`.
FK_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

}  // namespace fk::ptx
