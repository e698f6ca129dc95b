// Argument structs from a fuzzer's bytes: nearly valid, so that they get past the first check.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <memory>
#include <vector>

#include "common/latent_pool.h"

class Arguments {
 public:
  Arguments(const uint8_t* data, size_t size) : bytes_(data, size), is_huge_(one_in(3)) {}

  bool one_in(int count) { return between(1, count) == count; }
  int between(int least, int most) { return bytes_.ConsumeIntegralInRange(least, most); }

  template <class T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[between(0, int(values.size()) - 1)];
  }

  // Mostly `usual`, and now and then anything.
  template <class T>
  T spoiled(T usual) {
    if (!one_in(128)) return usual;
    if (one_in(2)) return T(between(-2, 40));
    T any{};
    bytes_.ConsumeData(&any, sizeof(any));
    return any;
  }

  int64_t length() {
    return is_huge_ && one_in(2) ? (int64_t{1} << between(0, 34)) + between(-1, 1) : between(0, 5);
  }
  int64_t heads() { return is_huge_ ? pick({1, 2, 3, 8, 16, 64, 128, 1000}) : between(1, 3); }
  int64_t channels() { return one_in(4) ? between(1, 577) : pick({32, 64, 128, 192, 256, 512}); }
  int64_t channels_of(fatattn_type format) {
    const auto type = fatattn::Type(format);
    if (fatattn::is_packed(type)) return fatattn::packed_format(type).channels;
    return one_in(4) ? channels() : pick({512, 576});
  }
  fatattn_type float_type() { return pick<int>({FATATTN_BF16, FATATTN_F16, FATATTN_F32}); }

  fatattn_tensor tensor(fatattn_type type, std::vector<int64_t> shape) {
    const int32_t rank = one_in(128) ? between(0, FATATTN_MAX_RANK) : int32_t(shape.size());
    fatattn_tensor made{nullptr, spoiled(type), spoiled(rank), {}, {}};
    uint64_t stride = fatattn::element_bytes(fatattn::Type(type));
    for (size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
      made.shape[axis] = spoiled(shape[axis]);
      made.strides[axis] = spoiled(int64_t(one_in(32) ? -stride : stride));
    }
    allocate(made);
    return made;
  }

  fatattn_tensor maybe(fatattn_type type, std::vector<int64_t> shape) {
    return one_in(3) ? tensor(type, shape) : fatattn_tensor{};
  }

  fatattn_tensor cache(fatattn_type format, std::vector<int64_t> shape) {
    if (!fatattn::is_block(fatattn::Type(format)) && !fatattn::is_packed(fatattn::Type(format)))
      return tensor(format, shape);
    shape.back() = fatattn_row_bytes(format, shape.back());
    return tensor(FATATTN_U8, shape);
  }

  // They rise, as offsets and slots should, by up to `step` each.
  fatattn_tensor indices(std::vector<int64_t> shape, int step) {
    const fatattn_tensor made = tensor(pick<int>({FATATTN_I32, FATATTN_I64}), shape);
    if (!made.data) return made;
    std::vector<char>& memory = *memory_.back();
    const size_t size = made.type == FATATTN_I64 ? 8 : 4;
    int64_t value = 0;
    for (size_t at = 0; at + size <= memory.size(); at += size, value += between(0, step)) {
      const int64_t entry = one_in(16) ? -(int64_t{1} << 62) - 1 : spoiled(value);  // padding
      std::memcpy(&memory[at], &entry, size);
    }
    return made;
  }

  // Whether every array has memory, and the work is small.
  bool may_run() const { return may_run_ && !is_huge_; }

 private:
  // Exactly the bytes that it spans, so that the sanitizer sees a step outside them.
  void allocate(fatattn_tensor& made) {
    double count = 1, lowest = 0, highest = 0;
    for (int axis = 0; axis < std::min(made.rank, FATATTN_MAX_RANK); ++axis) {
      const double steps = double(std::max<int64_t>(made.shape[axis], 1) - 1);
      (made.strides[axis] < 0 ? lowest : highest) += steps * double(made.strides[axis]);
      count *= steps + 1;
    }
    may_run_ &= count < 1 << 13 && highest - lowest < 1 << 17;
    if (!may_run() || one_in(128)) return;
    const size_t size = size_t(highest - lowest) + fatattn::element_bytes(fatattn::Type(made.type));
    memory_.push_back(std::make_unique<std::vector<char>>(size, char(between(0, 255))));
    made.data = memory_.back()->data() - int64_t(lowest);
  }

  FuzzedDataProvider bytes_;
  const bool is_huge_;
  bool may_run_ = true;
  std::vector<std::unique_ptr<std::vector<char>>> memory_;
};
