// Barriers in shared memory (mbarrier, from sm_80), and the pipelines of stages that they guard.
#pragma once

#include "fatkernels/ptx/copy.cuh"

namespace fk::ptx {

// A phase ends when `count` threads have arrived. The block must sync between init and first use.
class Barrier {
 public:
  FK_DEVICE void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }

  FK_DEVICE void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address())
                 : "memory");
  }

  // Counts as one arrival. racecheck does not see that it orders the other lanes too.
  FK_DEVICE void arrive_as_warp() {
    __syncwarp();
    if (lane_id() == 0) arrive();
  }

  // One arrival, which comes when this thread's earlier cp.async copies have landed.
  FK_DEVICE void arrive_when_copied() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Two arrivals: for this thread's stores, and for its copies. The form of cp.async.mbarrier that
  // raises the count itself would spare one, but synccheck miscounts it.
  FK_DEVICE void arrive_when_stored_and_copied() {
    arrive_when_copied();
    arrive();
  }
  static constexpr int kArrivalsOfStoringWarp = 2 * kWarpSize;

  // Waits for the end of the latest phase whose number has this parity. On a new barrier, a wait
  // for parity 1 returns at once.
  FK_DEVICE void wait(int parity) {
#define FK_WAIT(how)                                  \
  asm volatile("{ .reg .pred p; again: mbarrier." how \
               ".parity.shared.b64 p, [%0], %1; "     \
               "@!p bra again; }" ::"r"(address()),   \
               "r"(parity)                            \
               : "memory")
    if constexpr (kArch >= 90) {
      FK_WAIT("try_wait");
    } else {
      FK_WAIT("test_wait");
    }
#undef FK_WAIT
  }

  // From sm_90.
  FK_DEVICE void arrive_and_wait() {
    asm volatile(
        "{ .reg .b64 state; .reg .pred p; mbarrier.arrive.shared.b64 state, [%0]; "
        "again: mbarrier.try_wait.shared.b64 p, [%0], state; @!p bra again; }" ::"r"(address())
        : "memory");
  }

  FK_DEVICE uint32_t address() const { return shared_address(&word_); }

 private:
  uint64_t word_;
};

// A stage of a pipeline, and the parity of its barriers' phase.
struct PipelineState {
  int stage = 0;
  int phase = 0;

  // For a caller that keeps only a count, in one register.
  template <int kStages>
  static FK_DEVICE PipelineState after(uint32_t steps) {
    static_assert((kStages & (kStages - 1)) == 0, "the count may wrap");
    return {int(steps % kStages), int(steps / kStages % 2)};
  }

  // By at most all of the stages.
  FK_DEVICE void advance(int stages, int steps = 1) {
    stage += steps;
    if (stage >= stages) {
      stage -= stages;
      phase ^= 1;
    }
  }
};

template <int kStages>
struct Pipeline {
  Barrier full[kStages], empty[kStages];

  FK_DEVICE void init(int filling_arrivals, int reading_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(filling_arrivals);
      empty[stage].init(reading_warps * kWarpSize);
    }
  }

  FK_DEVICE void wait_until_empty(PipelineState place) { empty[place.stage].wait(place.phase ^ 1); }
  FK_DEVICE void wait_until_full(PipelineState place) { full[place.stage].wait(place.phase); }
  FK_DEVICE void release(PipelineState place) { empty[place.stage].arrive(); }
};

// The block's numbered barriers, for some of its warps. Number 0 is __syncthreads'.
FK_DEVICE void sync_at(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// The same, and whether any of the threads brought `true`.
FK_DEVICE bool any_at(int number, int threads, bool value) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(number), "r"(threads), "r"(int(value))
      : "memory");
  return any;
}

FK_DEVICE void arrive_at(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

}  // namespace fk::ptx
