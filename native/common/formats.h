// The element types and cache formats, and what each looks like in memory.
#pragma once

#include "common/namespace.h"
#include "fatattn/fatattn.h"
#include "fatkernels/ptx/numbers.h"

namespace fatattn {

enum class Type : int32_t {
  kNone = 0,
  kF32 = FATATTN_F32,
  kF16 = FATATTN_F16,
  kBf16 = FATATTN_BF16,
  kE4m3 = FATATTN_E4M3,
  kE5m2 = FATATTN_E5M2,
  kQ8_0 = FATATTN_Q8_0,
  kQ5_1 = FATATTN_Q5_1,
  kQ5_0 = FATATTN_Q5_0,
  kQ4_1 = FATATTN_Q4_1,
  kQ4_0 = FATATTN_Q4_0,
  kDsMla = FATATTN_FP8_DS_MLA,
  kDsV4 = FATATTN_FP8_DS_V4,
  kDsIndex = FATATTN_FP8_DS_INDEX,
  kU8 = FATATTN_U8,
  kBool = FATATTN_BOOL,
  kI32 = FATATTN_I32,
  kI64 = FATATTN_I64,
};

constexpr int kBlockChannels = 32;

FK_HD constexpr bool is_float(Type type) { return type >= Type::kF32 && type <= Type::kBf16; }
FK_HD constexpr bool is_fp8(Type type) { return type == Type::kE4m3 || type == Type::kE5m2; }
FK_HD constexpr bool is_block(Type type) { return type >= Type::kQ8_0 && type <= Type::kQ4_0; }
FK_HD constexpr bool is_format(Type type) { return type >= Type::kF32 && type <= Type::kQ4_0; }
// Only the latent operations take these; see latent_pool.h.
FK_HD constexpr bool is_packed(Type type) { return type >= Type::kDsMla && type <= Type::kDsIndex; }

// A ggml block is an fp16 scale, an optional fp16 minimum, an optional 32 fifth bits, then the
// payload. Payload byte j is channel j, or for nibbles channel j below channel j + 16.
FK_HD constexpr bool has_minimum(Type type) { return type == Type::kQ4_1 || type == Type::kQ5_1; }
FK_HD constexpr int level_bits(Type type) {
  return type == Type::kQ8_0 ? 8 : type == Type::kQ5_0 || type == Type::kQ5_1 ? 5 : 4;
}
FK_HD constexpr int fifth_bits_offset(Type type) { return has_minimum(type) ? 4 : 2; }
FK_HD constexpr int payload_offset(Type type) {
  return fifth_bits_offset(type) + (level_bits(type) == 5 ? 4 : 0);
}
FK_HD constexpr int block_bytes(Type type) {
  return fifth_bits_offset(type) + level_bits(type) * kBlockChannels / 8;
}
// The unsigned level that stands for zero.
FK_HD constexpr int zero_level(Type type) {
  return has_minimum(type) ? 0 : 1 << (level_bits(type) - 1);
}

// A block's values can pass fp16's range. Unpacked at 2^-headroom of their size they cannot, and
// the coarser subnormals cost under 4e-6, far less than the format's own step.
FK_HD constexpr int headroom_bits(Type format) {
  return is_block(format) ? level_bits(format) - !has_minimum(format) : 0;
}

FK_HD constexpr int element_bytes(Type type) {
  if (type == Type::kI64) return 8;
  if (type == Type::kF32 || type == Type::kI32) return 4;
  return type == Type::kF16 || type == Type::kBf16 ? 2 : 1;
}

FK_HD constexpr int64_t row_bytes(Type format, int64_t channels) {
  return is_block(format) ? channels / kBlockChannels * block_bytes(format)
                          : channels * element_bytes(format);
}

constexpr const char* name_of(Type type) {
  switch (type) {
    case Type::kF32: return "fp32";
    case Type::kF16: return "fp16";
    case Type::kBf16: return "bf16";
    case Type::kE4m3: return "fp8_e4m3";
    case Type::kE5m2: return "fp8_e5m2";
    case Type::kQ8_0: return "q8_0";
    case Type::kQ5_1: return "q5_1";
    case Type::kQ5_0: return "q5_0";
    case Type::kQ4_1: return "q4_1";
    case Type::kQ4_0: return "q4_0";
    case Type::kDsMla: return "fp8_ds_mla";
    case Type::kDsV4: return "fp8_ds_v4";
    case Type::kDsIndex: return "fp8_ds_index";
    case Type::kU8: return "uint8";
    case Type::kBool: return "bool";
    case Type::kI32: return "int32";
    case Type::kI64: return "int64";
    default: return "unknown";
  }
}

template <Type kType>
struct FormatTag {
  static constexpr Type value = kType;
};

// Calls `action` with the format as a compile-time tag. On a GPU the branch is warp-uniform, so
// code that handles K and V in separate calls grows with the sum of the formats.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Action>
FK_HD void with_format(Type format, Action&& action) {
  switch (format) {
    case Type::kF32: return action(FormatTag<Type::kF32>{});
    case Type::kF16: return action(FormatTag<Type::kF16>{});
    case Type::kBf16: return action(FormatTag<Type::kBf16>{});
    case Type::kE4m3: return action(FormatTag<Type::kE4m3>{});
    case Type::kE5m2: return action(FormatTag<Type::kE5m2>{});
    case Type::kQ8_0: return action(FormatTag<Type::kQ8_0>{});
    case Type::kQ5_1: return action(FormatTag<Type::kQ5_1>{});
    case Type::kQ5_0: return action(FormatTag<Type::kQ5_0>{});
    case Type::kQ4_1: return action(FormatTag<Type::kQ4_1>{});
    case Type::kQ4_0: return action(FormatTag<Type::kQ4_0>{});
    default: __builtin_unreachable();
  }
}

// One element of fp32, fp16 or bf16.
FK_HD float load_float(Type type, const char* address) {
  if (type == Type::kF32) return load_as<float>(address);
  const uint16_t bits = load_as<uint16_t>(address);
  return type == Type::kF16 ? from_f16(bits) : from_bf16(bits);
}

// The same in two steps, so that a GPU need not wait for the load.
FK_HD uint32_t load_float_bits(Type type, const char* address) {
  return type == Type::kF32 ? load_as<uint32_t>(address) : load_as<uint16_t>(address);
}

// Or else zero, and the address may be anything. On a GPU it has no branch, so that many such loads
// fly together.
FK_HD uint32_t load_float_bits_if(bool is_wanted, Type type, const char* start,
                                  int64_t offset = 0) {
#ifdef __CUDA_ARCH__
  uint32_t bits = 0;
  asm volatile(
      "{ .reg .pred p, q; setp.ne.u32 p, %2, 0; setp.ne.u32 q, %3, 0; @p ld.global.b32 %0, [%1]; "
      "@q ld.global.u16 %0, [%1]; }"
      : "+r"(bits)
      : "l"(start + offset), "r"(int(is_wanted && type == Type::kF32)),
        "r"(int(is_wanted && type != Type::kF32))
      : "memory");
  return bits;
#else
  return is_wanted ? load_float_bits(type, start + offset) : 0;
#endif
}

FK_HD float float_from_bits(Type type, uint32_t bits) {
  if (type == Type::kF32) return bit_cast<float>(bits);
  return type == Type::kF16 ? from_f16(uint16_t(bits)) : from_bf16(uint16_t(bits));
}

// The same, with no branch on a GPU. A 16-bit type's high half is ignored.
FK_HD float widened(Type type, uint32_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("{ .reg .pred p; .reg .b32 a; .reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l; "
      "shl.b32 a, %1, %2; setp.ne.u32 p, %3, 0; selp.b32 %0, %0, a, p; }"
      : "=&f"(value)
      : "r"(bits), "r"(type == Type::kF32 ? 0 : 16), "r"(int(type == Type::kF16)));
  return value;
#else
  return float_from_bits(type, bits);
#endif
}

// Two fp16 or bf16 values; the first is in the low half.
FK_HD uint32_t to_pair(Type type, float first, float second) {
  return type == Type::kF16 ? to_f16(first) | uint32_t(to_f16(second)) << 16
                            : to_bf16(first) | uint32_t(to_bf16(second)) << 16;
}

FK_HD void store_float(Type type, char* address, float value) {
  if (type == Type::kF32) return store_as(address, value);
  store_as(address, type == Type::kF16 ? to_f16(value) : to_bf16(value));
}

}  // namespace fatattn
