#include "log/exit_log.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <mutex>
#include <utility>

#include "fatkernels/runtime/error.h"
#include "log/recorder.h"

namespace fatattn {
namespace {

struct ExitLog {
  Tally tally;
  std::filesystem::path file;
  pid_t owner = getpid();  // a forked child would report its parent's calls again

  explicit ExitLog(std::string name) {
    if (name.empty()) return;
    if (const size_t at = name.find("%p"); at != name.npos) name.replace(at, 2, concat(owner));
    file = std::filesystem::absolute(name);
    if (access(file.parent_path().c_str(), W_OK) != 0) {
      bad_value("FATATTN_CALL_LOG is ", name,
                ", whose folder cannot be written: ", std::strerror(errno));
    }
  }

  // Whole, or not at all.
  bool save() const {
    const std::string text = tally.json(), draft = concat(file.string(), ".", owner, ".tmp");
    FILE* stream = std::fopen(draft.c_str(), "we");
    bool is_saved = stream && std::fputs(text.c_str(), stream) >= 0;
    is_saved = stream && std::fclose(stream) == 0 && is_saved &&
               std::rename(draft.c_str(), file.c_str()) == 0;
    if (is_saved) return true;
    std::fprintf(stderr, "fatattn: %s cannot be written: %s\n", file.c_str(), std::strerror(errno));
    std::remove(draft.c_str());
    return false;
  }
};

ExitLog* instance = nullptr;

void report() noexcept {
  if (instance->owner != getpid()) return;
  try {
    recorder::read([] {
      if (instance->file.empty() || !instance->save())
        std::fputs(instance->tally.table().c_str(), stderr);
    });
  } catch (...) {
    std::fputs("fatattn: the call log was lost, because CUDA had already shut down\n", stderr);
  }
  instance->owner = 0;
}

}  // namespace

Tally& exit_log(const std::string& file, bool is_on_gpu) {
  static std::mutex mutex;
  static bool has_handler[2];
  const std::lock_guard lock(mutex);
  if (!instance) instance = new ExitLog(file);
  // Handlers run last first, so one that is added after CUDA has started runs before it stops.
  if (!std::exchange(has_handler[is_on_gpu], true)) std::atexit(report);
  return instance->tally;
}

}  // namespace fatattn
