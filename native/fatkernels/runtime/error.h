// Host code reports failure by throwing; entry points turn that into a status and a message.
#pragma once

#include <cstdio>
#include <string>
#include <type_traits>

namespace fk {

enum class Status {
  kValue = 1,  // a bad pointer, size, shape, stride or option
  kType,
  kNoKernel,  // valid, but the build, a forced tier or `strict` rules it out
  kDriver,    // no driver, one that is too old, or no such GPU
  kDevice,    // CUDA reported a failure
  kInternal,  // the host ran out of memory or threads
};

struct Error {
  Status status;
  std::string message;
};

template <class Part>
void append(std::string& text, const Part& part) {
  if constexpr (std::is_floating_point_v<Part>) {
    char digits[32];
    std::snprintf(digits, sizeof(digits), "%g", double(part));
    text += digits;
  } else if constexpr (std::is_integral_v<Part>) {
    text += std::to_string(part);
  } else {
    text += part;
  }
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Status status, const Parts&... parts) {
  throw Error{status, concat(parts...)};
}

template <class... Parts>
[[noreturn]] void bad_value(const Parts&... parts) {
  fail(Status::kValue, parts...);
}

}  // namespace fk
