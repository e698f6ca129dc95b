// Conversions between fp32 and the narrow floats. Host and device give the same bits.
#pragma once

#include <cmath>

#include "fatkernels/ptx/portable.h"

namespace fk {

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLowestFloat = -3.40282347e38f;
constexpr float kLargestF16 = 65504.0f;
constexpr float kLargestBf16 = 3.38953139e38f;
constexpr float kLargestE4m3 = 448.0f;
constexpr float kLargestE5m2 = 57344.0f;

// A product that is rounded on its own, never fused into a following sum.
FK_HD float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// Good to a few ulps; on a GPU, each is two instructions, and takes subnormals for zero.
#ifdef __CUDA_ARCH__
FK_HD float quick_exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}
FK_HD float quick_log(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x * 0.693147181f;
}
FK_HD float quick_divide(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
}
#else
FK_HD float quick_exp(float x) { return expf(x); }
FK_HD float quick_log(float x) { return logf(x); }
FK_HD float quick_divide(float a, float b) { return a / b; }
#endif

FK_HD float saturated(float x, float largest) {
  return x > largest ? largest : x < -largest ? -largest : x;  // NaN stays NaN
}

// Rounds a magnitude that is within range to nearest even, in a float of the given widths.
template <int kExponentBits, int kMantissaBits>
FK_HD uint32_t narrow_magnitude(uint32_t bits) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr uint32_t kRebias = 127 - ((1 << (kExponentBits - 1)) - 1);
  if (bits < (kRebias + 1) << 23) {
    // Subnormal: adding this leaves the rounded count of smallest steps in the low bits.
    const uint32_t aligner = (kRebias + 1 + kDropped) << 23;
    return bit_cast<uint32_t>(bit_cast<float>(bits) + bit_cast<float>(aligner)) - aligner;
  }
  const uint32_t half = (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1);
  return (bits - (kRebias << 23) + half) >> kDropped;
}

FK_HD float from_f16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const uint32_t magnitude = uint32_t(bits & 0x7fff) << 13;
  const uint32_t finite = bit_cast<uint32_t>(bit_cast<float>(magnitude) * 0x1p112f);
  const uint32_t special = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return bit_cast<float>(finite | special | uint32_t(bits & 0x8000) << 16);
#endif
}

FK_HD uint16_t to_f16(float value) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  if (value != value) return 0x7fff;
  const uint32_t bits = bit_cast<uint32_t>(saturated(value, 65536.0f));  // which becomes infinity
  return uint16_t((bits >> 16 & 0x8000) | narrow_magnitude<5, 10>(bits & 0x7fffffff));
#endif
}

FK_HD float from_bf16(uint16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }

FK_HD uint16_t to_bf16(float value) {
#if __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7fff : uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#endif
}

FK_HD float from_e5m2(uint8_t bits) { return from_f16(uint16_t(bits << 8)); }

FK_HD float from_e4m3(uint8_t bits) {
  const int magnitude = bits & 0x7f;
  return from_f16(magnitude == 0x7f ? 0x7fff : uint16_t((bits & 0x80) << 8 | magnitude << 7)) * 256;
}

template <int kExponentBits>
FK_HD uint8_t to_saturated_fp8(float value, float largest) {
  if (value != value) return 0x7f;
  const uint32_t bits = bit_cast<uint32_t>(saturated(value, largest));
  return uint8_t((bits >> 24 & 0x80) |
                 narrow_magnitude<kExponentBits, 7 - kExponentBits>(bits & 0x7fffffff));
}

FK_HD uint8_t to_e4m3(float value) { return to_saturated_fp8<4>(value, kLargestE4m3); }
FK_HD uint8_t to_e5m2(float value) { return to_saturated_fp8<5>(value, kLargestE5m2); }

}  // namespace fk
