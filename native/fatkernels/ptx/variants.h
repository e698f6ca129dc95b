// How a kernel group hands its kernels to the run time, which knows them by number.
#pragma once

#include <type_traits>
#include <utility>

// One of the group's sources defines this, in any namespace.
#define FK_GROUP(name) extern "C" fk::Variants fk_##name##_variants()

namespace fk {

// Each entry is a __global__ function, or a launcher for Stream::launch_by_host.
struct Variants {
  const void* const* entries;
  int count;
  int first = 0;  // the number of the first
};

template <auto... kEntries>
Variants listed_variants() {
  static const void* const entries[] = {reinterpret_cast<const void*>(kEntries)...};
  return {entries, sizeof...(kEntries)};
}

template <int kFirst, class EntryOf, int... kIndices>
Variants numbered_variants(EntryOf entry_of, std::integer_sequence<int, kIndices...>) {
  static const void* const entries[] = {
      reinterpret_cast<const void*>(entry_of(std::integral_constant<int, kFirst + kIndices>()))...};
  return {entries, sizeof...(kIndices), kFirst};
}

// `entry_of` takes each number from kFirst to kEnd - 1, as a std::integral_constant.
template <int kEnd, int kFirst = 0, class EntryOf>
Variants numbered_variants(EntryOf entry_of) {
  return numbered_variants<kFirst>(entry_of, std::make_integer_sequence<int, kEnd - kFirst>());
}

}  // namespace fk
