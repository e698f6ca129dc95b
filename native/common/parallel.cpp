#include "common/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace fatattn {
namespace {

constexpr double kOperationsPerThread = 1e6;  // several times the cost of starting one

int usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return int(std::thread::hardware_concurrency());
}

}  // namespace

void parallel_for(int64_t count, double operations, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      for (int64_t index; (index = next++) < count;) task(index);
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  };

  const double worthwhile = std::min(double(count), operations / kOperationsPerThread);
  const int threads = worthwhile < 2 ? 1 : int(std::min(worthwhile, double(usable_cores())));
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    for (int i = 1; i < threads; ++i) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // The system has no more threads to give; those that started do all the work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace fatattn
