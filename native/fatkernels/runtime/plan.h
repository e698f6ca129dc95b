// What a kernel decides on the host, before anything runs.
#pragma once

#include <cstdint>

#include "fatkernels/runtime/inline_vector.h"
#include "fatkernels/runtime/registry.h"

namespace fk {

// If only `x` is given and it passes 2^31, it is folded into rows, and may be rounded up.
struct Grid {
  int64_t x = 0;
  int y = 1, z = 1;

  int64_t blocks() const { return x * y * z; }
};

constexpr int kPortableCluster = 8;  // a whole H100 or H200 takes twice as many blocks

struct Launch {
  Group group;
  int variant = 0;
  Grid grid;  // with no blocks, nothing is launched
  int threads;
  int shared_bytes = 0;
  int cluster = 1;  // blocks along x, from sm_90
  // Programmatic dependent launch: it may start before the previous kernel ends. It then races,
  // unless it calls wait_for_previous_kernel().
  bool pdl = false;
};

class Plan {
 public:
  // In the order in which they run. One of them is the main launch, which names the plan.
  void add(const Launch& launch) { launches_.push_back(launch); }
  void add_main(const Launch& launch) {
    main_ = launches_.size();
    add(launch);
  }
  const auto& launches() const { return launches_; }
  const Launch& main() const { return launches_[main_]; }

  // Whatever else the kernel's own `launch` needs. It starts as zeros.
  template <class State>
  State& emplace() {
    static_assert(sizeof(State) <= sizeof(state_) && alignof(State) <= 8 &&
                  std::is_trivially_copyable_v<State>);
    return *new (state_) State();
  }
  template <class State>
  State& get() {
    return *std::launder(reinterpret_cast<State*>(state_));
  }
  template <class State>
  const State& get() const {
    return *std::launder(reinterpret_cast<const State*>(state_));
  }

 private:
  InlineVector<Launch, 5> launches_;
  int main_ = 0;
  alignas(8) unsigned char state_[320];
};

}  // namespace fk
