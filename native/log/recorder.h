// Runs calls, and adds them to every open log.
#pragma once

#include <atomic>

#include "fatkernels/runtime/gpu.h"
#include "log/tally.h"

namespace fatattn::recorder {

inline std::atomic<int> open_logs{0};

void open(Tally& tally);
void close(Tally& tally);

// Waits for every call so far, and then lets `look` see the tallies at rest.
void read(const std::function<void()>& look);

// `also` is a tally that is not open, or null.
void run_on_cpu(const LoggedCall& call, Tally* also, const std::function<void()>& work);
void run_on_gpu(LoggedCall call, Tally* also, gpu::Stream& stream,
                const std::function<void()>& work);

}  // namespace fatattn::recorder
