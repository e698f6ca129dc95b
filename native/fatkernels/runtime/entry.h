// What a library's C entry points need: statuses in place of exceptions, and warnings by callback.
#pragma once

#include <exception>

#include "fatkernels/runtime/error.h"

// Everything else in a library that has the run time is hidden.
#define FK_EXPORT extern "C" __attribute__((visibility("default")))

namespace fk {

// The message of this thread's latest failure.
const char* last_error();

int record_error(Status status, const char* message) noexcept;

// Zero, or the Status that `body` failed with.
template <class Body>
int guarded(Body&& body) noexcept {
  try {
    body();
    return 0;
  } catch (const Error& error) {
    return record_error(error.status, error.message.c_str());
  } catch (const std::exception& error) {
    return record_error(Status::kInternal, error.what());
  } catch (...) {
    return record_error(Status::kInternal, "the log callback threw an exception");
  }
}

// Setting one, or null for none, starts the count of causes afresh.
using LogCallback = void (*)(const char* message, void* user_data);
void set_log_callback(LogCallback callback, void* user_data);

// Gives that callback each message once. It is static text.
void log_once(const char* message);

// The same, for a fallback.
void warn_once(const char* operation, const char* cause);

inline std::string fallback_message(const char* operation, const char* cause) {
  return concat(operation,
                " falls back to the simt tier. The tensor-core kernel was refused: ", cause, ".");
}

}  // namespace fk
