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
  std::set<std::pair<const char*, const char*>> reported;
};

Log& the_log() {
  static Log* const log = new Log;
  return *log;
}

// The message is made only if it is given, since every call that falls back comes here.
template <class Message>
void report_once(const char* operation, const char* cause, Message message) {
  Log& log = the_log();
  std::unique_lock lock(log.mutex);
  if (!log.callback || !log.reported.emplace(operation, cause).second) return;
  const auto callback = log.callback;
  void* const user_data = log.user_data;
  lock.unlock();  // the callback may call the library
  callback(message().c_str(), user_data);
}

}  // namespace

const char* last_error() { return latest_error; }

int record_error(Status status, const char* message) noexcept {
  std::snprintf(latest_error, sizeof(latest_error), "%s", message);
  return int(status);
}

void log_once(const char* message) {
  report_once(nullptr, message, [&] { return std::string(message); });
}

void warn_once(const char* operation, const char* cause) {
  report_once(operation, cause, [&] { return fallback_message(operation, cause); });
}

void set_log_callback(LogCallback callback, void* user_data) {
  Log& log = the_log();
  const std::lock_guard lock(log.mutex);
  log.callback = callback;
  log.user_data = user_data;
  log.reported.clear();
}

}  // namespace fk
