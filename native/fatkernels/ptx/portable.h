// Lets one definition serve the host compiler and nvcc.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define FK_HD __host__ __device__ __forceinline__
#define FK_DEVICE __device__ __forceinline__
#else
#define FK_HD inline
#endif

#ifdef __CUDA_ARCH__
#define FK_UNROLL _Pragma("unroll")
#define FK_ROLLED _Pragma("unroll 1")
#else
#define FK_UNROLL
#define FK_ROLLED
#endif

// Keeps a rare path out of line: on a GPU, every jump over code restarts the instruction prefetch.
#define FK_RARELY(condition) __builtin_expect(bool(condition), false)

namespace fk {

constexpr int kWarpSize = 32, kWarpgroupThreads = 128;

template <class T>
FK_HD constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FK_HD constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FK_HD constexpr T clamp(T value, T low, T high) {
  return fk::min(fk::max(value, low), high);
}

template <class T, class U>
FK_HD constexpr T ceil_div(T value, U divisor) {
  return (value + T(divisor) - 1) / T(divisor);
}

template <class T, class U>
FK_HD constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * T(multiple);
}

// What is in memory is read again after this, and so holds no register across it.
FK_HD void spare_registers() {
#ifdef __CUDA_ARCH__
  asm volatile("" ::: "memory");
#endif
}

// The bits that it takes to write a value.
FK_HD int bit_width(int value) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(value);
#else
  return value ? 32 - __builtin_clz(value) : 0;
#endif
}

template <class To, class From>
FK_HD To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Reads or writes a naturally aligned value in untyped memory.
template <class T>
FK_HD T load_as(const char* address) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const T*>(address);
#else
  T value;
  memcpy(&value, address, sizeof(T));
  return value;
#endif
}

template <class T>
FK_HD void store_as(char* address, const T& value) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<T*>(address) = value;
#else
  memcpy(address, &value, sizeof(T));
#endif
}

// Division of values below 2^31 by a run-time constant, as one multiply and one shift.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int32_t divisor) : divisor_(divisor), shift_(31) {
    while ((int64_t{1} << (shift_ - 31)) < divisor) ++shift_;
    multiplier_ = uint32_t(ceil_div(uint64_t{1} << shift_, divisor));
  }
  FK_HD int32_t value() const { return divisor_; }
  FK_HD int32_t quotient(int32_t n) const {
    return int32_t((uint64_t(uint32_t(n)) * multiplier_) >> shift_);
  }
  FK_HD int32_t ceil_quotient(int32_t n) const { return quotient(n + divisor_ - 1); }
  FK_HD int32_t remainder(int32_t n) const { return n - quotient(n) * divisor_; }

 private:
  int32_t divisor_;
  uint32_t shift_;
  uint32_t multiplier_;
};

}  // namespace fk
