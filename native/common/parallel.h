#pragma once

#include <cstdint>
#include <functional>

namespace fatattn {

// Calls `task(index)` for every index below `count`. `operations` is a rough total of the work,
// from which the thread count follows. Threads live only for the call, so a fork finds none.
void parallel_for(int64_t count, double operations, const std::function<void(int64_t)>& task);

}  // namespace fatattn
