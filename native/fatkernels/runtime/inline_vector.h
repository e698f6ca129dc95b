#pragma once

#include <new>
#include <stdexcept>
#include <type_traits>

namespace fk {

// A vector that never allocates, since every call makes some.
template <class T, int kCapacity>
class InlineVector {
 public:
  InlineVector() {}

  void push_back(const T& item) {
    if (size_ == kCapacity) throw std::length_error("an InlineVector is full");
    new (items_ + size_++) T(item);
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const T* begin() const { return items_; }
  const T* end() const { return items_ + size_; }
  const T& operator[](int index) const { return items_[index]; }
  const T& back() const { return items_[size_ - 1]; }

 private:
  static_assert(std::is_trivially_destructible_v<T>);
  int size_ = 0;
  union {
    T items_[kCapacity];
  };
};

}  // namespace fk
