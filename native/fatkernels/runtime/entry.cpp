#include "fatkernels/runtime/entry.h"

#include <mutex>
#include <set>

namespace fk {
namespace {

thread_local char latest_error[1024] = "";

struct Log {
  std::mutex mutex;
  LogCallback callback = nullptr;
  void* user_data = nullptr;
  // Operations and causes. They are static text, so the address is the identity.
  std::set<std::string> reported;
};

Log& the_log() {
  static Log* const log = new Log;
  return *log;
}

}  // namespace

const char* last_error() { return latest_error; }

int record_error(Status status, const char* message) noexcept {
  std::snprintf(latest_error, sizeof(latest_error), "%s", message);
  return int(status);
}

void log_once(const std::string& message) {
  Log& log = the_log();
  std::unique_lock lock(log.mutex);
  if (!log.callback || !log.reported.insert(message).second) return;
  const auto callback = log.callback;
  void* const user_data = log.user_data;
  lock.unlock();  // the callback may call the library
  callback(message.c_str(), user_data);
}

void warn_once(const char* operation, const char* cause) {
  log_once(fallback_message(operation, cause));
}

void set_log_callback(LogCallback callback, void* user_data) {
  Log& log = the_log();
  const std::lock_guard lock(log.mutex);
  log.callback = callback;
  log.user_data = user_data;
  log.reported.clear();
}

}  // namespace fk
