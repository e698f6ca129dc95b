// A caller's array, checked, with the name that errors call it by.
#pragma once

#include <initializer_list>

#include "common/codec.h"
#include "common/views.h"
#include "fatkernels/runtime/error.h"

namespace fatattn {

enum class Purpose { kQuery, kRun };

class Tensor {
 public:
  // Checks what holds for any array, if it is given. `raw` must outlive this.
  Tensor(const char* name, const fatattn_tensor& raw, Purpose purpose);

  explicit operator bool() const { return type() != Type::kNone; }
  const char* name() const { return name_; }
  Type type() const { return Type(raw_.type); }
  char* data() const { return static_cast<char*>(raw_.data); }
  int rank() const { return raw_.rank; }

  // Negative axes count from the end. An axis of one element has stride zero, so it broadcasts.
  int64_t size(int axis) const { return raw_.shape[position(axis)]; }
  int64_t stride(int axis) const {
    constexpr int64_t kWild = int64_t{1} << 40;
    const int64_t given = raw_.strides[position(axis)];
    // Nothing bounds an empty axis's stride, and kernels work out addresses that they never read.
    const bool is_wild = size(axis) == 0 && (given > kWild || given < -kWild);
    return size(axis) == 1 || is_wild ? 0 : given;
  }

  std::string shape_text() const;

  const Tensor& required() const;
  const Tensor& expect_rank(int expected, const char* axes) const;
  const Tensor& expect_shape(const int64_t* expected, int count, const char* axes) const;
  const Tensor& expect_shape(std::initializer_list<int64_t> expected, const char* axes) const {
    return expect_shape(expected.begin(), int(expected.size()), axes);
  }
  const Tensor& expect_type(Type expected, const char* why = "") const;
  const Tensor& expect_float() const;
  // No two elements may share an address.
  const Tensor& expect_writable() const;

  // The last axis as channels of `format`, which may be zero for the array's own type.
  RowLayout row_layout(fatattn_type format = 0, const char* format_name = "") const;

  Indices indices() const;

 private:
  int position(int axis) const {
    if (axis < 0 && axis + rank() < 0) refuse_rank();
    return axis < 0 ? axis + rank() : axis;
  }
  [[noreturn]] void refuse_rank() const;

  const char* name_;
  const fatattn_tensor& raw_;
};

// Refuses rows of `layout` that do not hold `channels` values, naming both sizes.
void expect_channels(const Tensor& tensor, const RowLayout& layout, int64_t channels,
                     const char* source);

}  // namespace fatattn
