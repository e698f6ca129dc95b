#include "api/fields.h"

namespace fatattn {

Rows rows_of(const Tensor& tensor, const RowLayout& layout) {
  return {tensor.data(), tensor.rank() == 4 ? tensor.stride(0) : 0, tensor.stride(-3),
          tensor.stride(-2), layout};
}

int64_t sequence_count(const Tensor& offsets) {
  offsets.expect_rank(1, "[B + 1]");
  if (offsets.size(0) == 0) bad_value(offsets.name(), " is empty; it must be [B + 1]");
  const int64_t count = offsets.size(0) - 1;
  if (count > kMaxSequences)
    bad_value(offsets.name(), " describes ", count, " sequences; the limit is 2^32");
  return count;
}

void check_head_size(const Tensor& tensor, int64_t channels, int limit) {
  if (channels < 1 || channels > limit) {
    bad_value(tensor.name(), " has a head size of ", channels, "; it must be from 1 to ", limit);
  }
}

int64_t likely_length(const char* name, int64_t hint, bool is_fixed_by_shape, int64_t most) {
  if (hint < 0) bad_value(name, " is ", hint, "; it cannot be negative");
  if (hint == 0) return most;
  if (is_fixed_by_shape && hint < most) {
    bad_value(name, " is ", hint, ", but every sequence has ", most, " tokens");
  }
  return fk::min(most, hint);
}

bool read_flag(const char* name, int32_t value) {
  if (value != 0 && value != 1) bad_value(name, " is ", value, "; it must be 0 or 1");
  return value;
}

float read_number(const char* name, bool is_present, float value, float otherwise) {
  if (!is_present && value != 0) bad_value(name, " is set, but its presence bit is not");
  if (!std::isfinite(value)) bad_value(name, " is ", value, "; it must be finite");
  return is_present ? value : otherwise;
}

float read_epsilon(uint32_t present, float value) {
  const float epsilon = read_number("eps", present & FATATTN_HAS_EPS, value, 1e-6f);
  if (epsilon < 0) bad_value("eps is ", epsilon, "; it cannot be negative");
  return epsilon;
}

HeadValues read_scale(const char* name, bool has_number, float number, const Tensor& array,
                      int64_t kv_heads) {
  const float uniform = read_number(name, has_number, number, 1);
  if (uniform == 0) bad_value(name, " is 0, which would make every value in the cache zero");
  if (has_number && array) bad_value(name, " is given both as a number and as an array");
  if (!array) return {nullptr, 0, 0, Type::kNone, uniform};
  array.expect_type(Type::kF32);
  if (array.rank() > 1 || (array.rank() == 1 && array.size(0) != 1)) {
    array.expect_shape({kv_heads}, "one value per KV head, or a single one");
  }
  return {array.data(), 0, array.rank() ? array.stride(0) : 0, Type::kF32, 1};
}

}  // namespace fatattn
