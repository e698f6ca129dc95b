#include "api/warnings.h"

#include <mutex>
#include <set>

#include "api/entry.h"

namespace fatattn {

namespace {

struct Log {
  std::mutex mutex;
  fatattn_log_callback callback = nullptr;
  void* user_data = nullptr;
  // Operations and causes. They are static text, so the address is the identity.
  std::set<std::pair<const char*, const char*>> reported;
};

Log& the_log() {
  static Log* const log = new Log;
  return *log;
}

}  // namespace

void warn_once(const char* operation, const char* cause) {
  Log& log = the_log();
  std::unique_lock lock(log.mutex);
  if (!log.callback || !log.reported.emplace(operation, cause).second) return;
  const auto callback = log.callback;
  void* const user_data = log.user_data;
  lock.unlock();  // the callback may call the library
  callback(concat(operation,
                  " falls back to the simt tier. The tensor-core kernel was refused: ", cause, ".")
               .c_str(),
           user_data);
}

void set_log_callback(fatattn_log_callback callback, void* user_data) {
  Log& log = the_log();
  const std::lock_guard lock(log.mutex);
  log.callback = callback;
  log.user_data = user_data;
  log.reported.clear();
}

}  // namespace fatattn
