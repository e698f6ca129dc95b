#include "api/overlap.h"

#include <algorithm>

#include "common/formats.h"
#include "fatkernels/runtime/error.h"

namespace fatattn {
namespace {

// From an array's lowest byte to its highest. It is empty if the array is.
struct Span {
  uint64_t lowest = 0;
  int64_t bytes = 0;

  explicit Span(const fatattn_tensor& array) {
    if (!array.type) return;
    lowest = reinterpret_cast<uintptr_t>(array.data);
    bytes = element_bytes(Type(array.type));
    for (int axis = 0; axis < array.rank && bytes; ++axis) {
      if (array.shape[axis] == 1) continue;
      const int64_t reach = (array.shape[axis] - 1) * (array.shape[axis] ? array.strides[axis] : 0);
      lowest += fk::min<int64_t>(reach, 0);
      bytes = array.shape[axis] ? bytes + std::abs(reach) : 0;
    }
  }

  bool meets(const Span& other) const {
    return bytes && other.bytes &&
           (lowest - other.lowest < uint64_t(other.bytes) ||
            other.lowest - lowest < uint64_t(bytes));
  }
};

// Sums of multiples of some strides, each multiple from zero to a limit: a bounded Diophantine
// equation, as in NumPy's shares_memory.
class Sums {
 public:
  void add(int64_t stride, int64_t limit) {
    if (limit == 0 || stride == 0) return;
    int at = 0;
    while (at < count_ && terms_[at].stride > std::abs(stride)) ++at;
    if (at == count_ || terms_[at].stride != std::abs(stride)) {
      for (int i = count_++; i > at; --i) terms_[i] = terms_[i - 1];
      terms_[at] = {std::abs(stride), 0};
    }
    terms_[at].limit += limit;
  }

  void add(const fatattn_tensor& array) {
    for (int axis = 0; axis < array.rank; ++axis) add(array.strides[axis], array.shape[axis] - 1);
    add(1, element_bytes(Type(array.type)) - 1);
  }

  int64_t largest(int from = 0) const {
    int64_t sum = 0;
    for (int i = from; i < count_; ++i) sum += terms_[i].stride * terms_[i].limit;
    return sum;
  }

  // Nested layouts leave one or two choices for each stride.
  bool reach(int64_t target, int from = 0) {
    if (from == count_) return target == 0;
    const auto [stride, limit] = terms_[from];
    const int64_t least = ceil_div(fk::max<int64_t>(target - largest(from + 1), 0), stride);
    for (int64_t n = fk::min(limit, target / stride); n >= least && --steps_left_ > 0; --n) {
      if (reach(target - n * stride, from + 1)) return true;
    }
    return false;
  }

 private:
  struct Term {
    int64_t stride, limit;
  } terms_[2 * FATATTN_MAX_RANK + 1] = {};  // largest stride first
  int count_ = 0;
  int steps_left_ = 2000;
};

// Two elements meet if a step of one or more along some axis is undone along the later ones.
bool overlaps_itself(const fatattn_tensor& array) {
  const int64_t size = element_bytes(Type(array.type));
  int64_t nested = size;
  int axis = array.rank - 1;
  for (; axis >= 0; --axis) {
    if (array.shape[axis] == 1) continue;
    if (std::abs(array.strides[axis]) < nested) break;
    nested += (array.shape[axis] - 1) * std::abs(array.strides[axis]);
  }
  for (; axis >= 0; --axis) {
    if (array.shape[axis] == 1) continue;
    Sums sums;
    for (int later = axis + 1; later < array.rank; ++later)
      sums.add(array.strides[later], 2 * (array.shape[later] - 1));
    const int64_t target = sums.largest() / 2 - std::abs(array.strides[axis]);
    sums.add(array.strides[axis], array.shape[axis] - 2);
    if (target >= 0 && sums.reach(target)) return true;
  }
  return false;
}

}  // namespace

// A byte's distance from the lowest of `a` and from the highest of `b` add up to the whole way.
bool share_bytes(const fatattn_tensor& a, const fatattn_tensor& b) {
  const Span first(a), second(b);
  if (!first.meets(second)) return false;
  Sums sums;
  sums.add(a);
  sums.add(b);
  return sums.reach(int64_t(second.lowest - first.lowest) + second.bytes - 1);
}

bool is_same_view(const fatattn_tensor& a, const fatattn_tensor& b) {
  bool is_same = a.data == b.data && a.type == b.type && a.rank == b.rank;
  for (int axis = 0; is_same && a.type && axis < a.rank; ++axis) {
    is_same = a.shape[axis] == b.shape[axis] &&
              (a.shape[axis] == 1 || a.strides[axis] == b.strides[axis]);
  }
  return is_same;
}

bool is_entry_of(const fatattn_tensor& entry, const fatattn_tensor& stack) {
  const int64_t offset =
      int64_t(reinterpret_cast<uintptr_t>(entry.data) - reinterpret_cast<uintptr_t>(stack.data));
  const int64_t stride = stack.shape[0] > 1 ? stack.strides[0] : 0;
  if (offset && (!stride || offset == INT64_MIN || offset % stride || offset / stride < 0 ||
                 offset / stride >= stack.shape[0])) {
    return false;
  }
  fatattn_tensor found{entry.data, stack.type, stack.rank - 1, {}, {}};
  std::copy_n(stack.shape + 1, found.rank, found.shape);
  std::copy_n(stack.strides + 1, found.rank, found.strides);
  return is_same_view(entry, found);
}

void expect_apart(const Named& written, const Named& other) {
  if (share_bytes(written.array, other.array))
    bad_value(written.name, " must not share memory with ", other.name);
}

void expect_apart(std::initializer_list<Named> outputs, std::initializer_list<Named> inputs) {
  for (const Named& output : outputs) {
    const Span span(output.array);
    if (!span.bytes) continue;
    if (overlaps_itself(output.array)) {
      bad_value(output.name, " is written to, so no two of its elements may share an address");
    }
    for (const Named* other = outputs.begin(); other != &output; ++other)
      expect_apart(output, *other);
    for (const Named& input : inputs) {
      if (span.meets(Span(input.array))) expect_apart(output, input);
    }
  }
}

fatattn_tensor bytes_at(void* data, uint64_t count) {
  return {data, FATATTN_U8, 1, {int64_t(count)}, {1}};
}

}  // namespace fatattn
