// What every C entry point does on the way in and out.
#pragma once

#include <algorithm>
#include <cstring>

#include "common/namespace.h"
#include "fatattn/fatattn.h"
#include "fatkernels/runtime/entry.h"

namespace fatattn {

static_assert(int(Status::kValue) == FATATTN_ERROR_VALUE &&
              int(Status::kType) == FATATTN_ERROR_TYPE &&
              int(Status::kNoKernel) == FATATTN_ERROR_NO_KERNEL &&
              int(Status::kDriver) == FATATTN_ERROR_DRIVER &&
              int(Status::kDevice) == FATATTN_ERROR_DEVICE &&
              int(Status::kInternal) == FATATTN_ERROR_INTERNAL);

// The bytes of the caller's struct that this library knows.
template <class Struct>
size_t known_size(const Struct* given, const char* name) {
  constexpr uint64_t kLargestSize = 1 << 16;
  if (!given) bad_value(name, " is null");
  uint64_t size;
  std::memcpy(&size, given, sizeof(size));
  // Every struct is a whole number of words. Any other size could cut a stride or a pointer short.
  if (size == 0 || size % sizeof(size) || size > kLargestSize) {
    bad_value(name, ".struct_size is ", size, "; set it to the struct's sizeof, here ",
              sizeof(Struct));
  }
  return std::min<size_t>(size, sizeof(Struct));
}

// A copy of a sized struct at this library's size.
template <class Struct>
Struct read_sized(const Struct* given, const char* name) {
  const size_t known = known_size(given, name);
  Struct copy;
  std::memcpy(&copy, given, known);
  std::memset(reinterpret_cast<char*>(&copy) + known, 0, sizeof(Struct) - known);
  for (size_t offset = known; offset < copy.struct_size; ++offset) {
    if (reinterpret_cast<const char*>(given)[offset] == 0) continue;
    bad_value(name, " sets byte ", offset, ", but fatattn " FATATTN_VERSION " knows only ",
              sizeof(Struct), " bytes of it; zero the struct first, or use a newer library");
  }
  return copy;
}

inline void expect_known_bits(const char* name, uint32_t bits, uint32_t known) {
  if (bits & ~known) {
    bad_value(name, " is ", bits,
              ", which sets bits that fatattn " FATATTN_VERSION " does not know");
  }
}

}  // namespace fatattn
