// Host code reports failure by throwing; the C entry points turn that into a status and a message.
#pragma once

#include <cstdio>
#include <string>
#include <type_traits>

#include "fatattn/fatattn.h"

namespace fatattn {

struct Error {
  fatattn_status status;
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
[[noreturn, gnu::cold, gnu::noinline]] void fail(fatattn_status status, const Parts&... parts) {
  throw Error{status, concat(parts...)};
}

template <class... Parts>
[[noreturn]] void bad_value(const Parts&... parts) {
  fail(FATATTN_ERROR_VALUE, parts...);
}

}  // namespace fatattn
