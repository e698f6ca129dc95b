#include "api/tensor.h"

#include <algorithm>

namespace fatattn {
namespace {

constexpr double kLargestExtent = 0x1p56;  // of a count or a span of bytes; sums stay in 64 bits

std::string bracketed(const int64_t* values, int count) {
  std::string text = "[";
  for (int i = 0; i < count; ++i) text += concat(i ? ", " : "", values[i]);
  return text + "]";
}

bool is_element_type(Type type) {
  return is_float(type) || is_fp8(type) || (type >= Type::kU8 && type <= Type::kI64);
}

}  // namespace

Tensor::Tensor(const char* name, const fatattn_tensor& raw, Purpose purpose)
    : name_(name), raw_(raw) {
  if (!*this) {
    if (raw.data) fail(Status::kType, name, " has data but no type");
    return;
  }
  if (!is_element_type(type())) {
    fail(Status::kType, name, ".type is ", raw.type, ", which is not an element type",
         is_block(type()) ? "; an array of blocks is FATATTN_U8, with the format given apart" : "");
  }
  if (rank() < 0 || rank() > FATATTN_MAX_RANK) {
    bad_value(name, " has ", rank(), " axes; it may have up to ", FATATTN_MAX_RANK);
  }
  bool is_empty = false;
  double count = 1, span = 0;
  uint64_t address_bits = reinterpret_cast<uintptr_t>(raw.data);
  for (int axis = 0; axis < rank(); ++axis) {
    if (size(axis) < 0) bad_value(name, " has shape ", shape_text(), ", with a negative size");
    is_empty |= size(axis) == 0;
    count *= double(fk::max<int64_t>(size(axis), 1));
    span += double(size(axis)) * std::abs(double(stride(axis)));
    address_bits |= uint64_t(stride(axis));
  }
  if (count > kLargestExtent || span > kLargestExtent) {
    bad_value(name, " has shape ", shape_text(), " and strides ", bracketed(raw.strides, rank()),
              ", which reach past 2^56");
  }
  if (is_empty) return;
  if (purpose == Purpose::kRun && !raw.data) bad_value(name, ".data is null");
  if (address_bits & (element_bytes(type()) - 1)) {
    bad_value(name, "'s address and byte strides ", bracketed(raw.strides, rank()),
              " must be multiples of ", element_bytes(type()), " for ", name_of(type()));
  }
}

std::string Tensor::shape_text() const { return bracketed(raw_.shape, rank()); }

void Tensor::refuse_rank() const {
  required();
  bad_value(name_, " has shape ", shape_text(), ", with too few axes");
}

const Tensor& Tensor::required() const {
  if (!*this) bad_value(name_, " is required");
  return *this;
}

const Tensor& Tensor::expect_rank(int expected, const char* axes) const {
  if (rank() != expected) bad_value(name_, " has shape ", shape_text(), "; it must be ", axes);
  return *this;
}

const Tensor& Tensor::expect_shape(const int64_t* expected, int count, const char* axes) const {
  if (!std::equal(expected, expected + count, raw_.shape, raw_.shape + rank())) {
    bad_value(name_, " has shape ", shape_text(), "; it must be ", bracketed(expected, count), ": ",
              axes);
  }
  return *this;
}

const Tensor& Tensor::expect_type(Type expected, const char* why) const {
  if (type() != expected) {
    fail(Status::kType, name_, " is ", name_of(type()), "; it must be ", name_of(expected), why);
  }
  return *this;
}

const Tensor& Tensor::expect_float() const {
  if (!is_float(type())) {
    fail(Status::kType, name_, " is ", name_of(type()), "; it must be fp16, bf16 or fp32");
  }
  return *this;
}

const Tensor& Tensor::expect_writable() const {
  if (std::count(raw_.shape, raw_.shape + rank(), 0)) return *this;
  for (int axis = 0; axis < rank(); ++axis) {
    if (size(axis) > 1 && stride(axis) == 0) {
      bad_value(name_, " is written to, so its axis ", axis, " cannot be broadcast");
    }
  }
  return *this;
}

RowLayout Tensor::row_layout(fatattn_type format, const char* format_name) const {
  if (rank() == 0) bad_value(name_, " needs at least one axis");
  RowLayout layout{format ? Type(format) : type(), 0, size(-1), stride(-1), 0};
  if (format && !is_format(layout.format)) {
    bad_value(format_name, " is ", format, ", which is not a cache format");
  }
  if (!is_format(layout.format)) {
    fail(Status::kType, name_, " is ", name_of(type()),
         "; it must be fp16, bf16, fp32 or fp8, or uint8 with ", format_name, " given");
  }
  const bool fits_in_bytes = is_block(layout.format) || is_fp8(layout.format);
  if (layout.format != type() && !(type() == Type::kU8 && fits_in_bytes)) {
    fail(Status::kType, format_name, " is ", name_of(layout.format), ", but ", name_, " is ",
         name_of(type()), is_block(layout.format) ? "; blocks are held in uint8" : "");
  }

  uint64_t address_bits = reinterpret_cast<uintptr_t>(raw_.data) | 16;
  uint64_t end = reinterpret_cast<uintptr_t>(raw_.data) + size(-1) * element_bytes(type());
  for (int axis = 0; axis + 1 < rank(); ++axis) {
    address_bits |= uint64_t(stride(axis));
    end += (size(axis) - 1) * fk::max<int64_t>(stride(axis), 0);
  }
  layout.end = end;
  if (stride(-1) == element_bytes(type())) layout.alignment = int32_t(address_bits & -address_bits);
  if (std::count(raw_.shape, raw_.shape + rank(), 0)) layout.alignment = 16;  // there is no row
  if (!is_block(layout.format)) return layout;

  const int bytes = block_bytes(layout.format);
  if (size(-1) % bytes) {
    bad_value(name_, " has rows of ", size(-1), " bytes, which is not a whole number of ",
              name_of(layout.format), " blocks of ", bytes, " bytes");
  }
  if (layout.alignment < 2) {
    bad_value(name_, " holds ", name_of(layout.format),
              " blocks, so its rows must be contiguous and start at even addresses");
  }
  layout.channels = size(-1) / bytes * kBlockChannels;
  return layout;
}

Indices Tensor::indices() const {
  if (!*this) return {};
  if (type() != Type::kI32 && type() != Type::kI64) {
    fail(Status::kType, name_, " is ", name_of(type()), "; it must be int32 or int64");
  }
  return {data(), rank() == 2 ? stride(0) : 0, stride(-1), true, type() == Type::kI64};
}

void expect_channels(const Tensor& tensor, const RowLayout& layout, int64_t channels,
                     const char* source) {
  if (layout.channels == channels) return;
  if (!is_block(layout.format)) {
    bad_value(tensor.name(), " has ", layout.channels, " channels, but ", source, " has ",
              channels);
  }
  if (channels % kBlockChannels) {
    bad_value(source, " has ", channels, " channels, but ", name_of(layout.format),
              " needs a multiple of ", kBlockChannels);
  }
  bad_value(tensor.name(), " has rows of ", tensor.size(-1), " bytes, but the ", channels,
            " channels of ", source, " take ", row_bytes(layout.format, channels), " bytes in ",
            name_of(layout.format));
}

}  // namespace fatattn
