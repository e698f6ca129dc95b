// An array of any Python framework, as a project's binding sees it.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <span>
#include <string_view>

#include "fatkernels/python/array_view.h"
#include "fatkernels/runtime/error.h"

namespace fk {

// As NumPy and PyTorch call it, such as float16 or bfloat16.
inline std::string name_of(DLDataType type) {
  constexpr const char* kSized[] = {"int", "uint", "float", nullptr, "bfloat", "complex"};
  if (type.lanes == 1) {
    if (type.code < std::size(kSized) && kSized[type.code])
      return concat(kSized[type.code], type.bits);
    if (type.code == kDLBool) return "bool";
    if (type.code == kDLFloat8_e4m3fn) return "float8_e4m3fn";
    if (type.code == kDLFloat8_e5m2) return "float8_e5m2";
    if (type.code == kDLFloat8_e8m0fnu) return "float8_e8m0fnu";
  }
  return concat("of DLPack's type ", type.code, ", with ", type.lanes, " x ", type.bits, " bits");
}

constexpr int64_t kAnySize = -1;

struct Tensor : ArrayView {
  // Throws unless it has this type and shape.
  void expect(std::string_view type_name, std::initializer_list<int64_t> sizes) const {
    if (name_of(type) != type_name)
      fail(Status::kType, name, " is ", name_of(type), "; it must be ", type_name);
    const auto fits = [](int64_t size, int64_t own) { return size == kAnySize || size == own; };
    if (!std::equal(sizes.begin(), sizes.end(), shape, shape + rank, fits))
      bad_value(name, " has shape ", text_of({shape, shape + rank}), "; it must be ",
                text_of(sizes));
  }

  // Its data. Throws unless it is contiguous, too.
  template <class Element>
  Element* contiguous(std::string_view type_name, std::initializer_list<int64_t> sizes) const {
    expect(type_name, sizes);
    const bool is_empty = std::count(shape, shape + rank, 0);
    int64_t stride = type.bits / 8;
    for (int axis = rank - 1; axis >= 0 && !is_empty; stride *= shape[axis--]) {
      if (shape[axis] > 1 && strides[axis] != stride) bad_value(name, " must be contiguous");
    }
    return static_cast<Element*>(data);
  }

 private:
  static std::string text_of(std::span<const int64_t> sizes) {
    std::string text;
    for (const int64_t size : sizes)
      text += concat(text.empty() ? "" : ", ", size == kAnySize ? "any" : std::to_string(size));
    return concat("[", text, "]");
  }
};

// One that the operation writes.
struct Output : Tensor {};

}  // namespace fk
