// Barriers in shared memory (mbarrier, from sm_80), and the rings of stages that they guard.
#pragma once

#include "fatkernels/ptx/copy.cuh"

namespace fatattn::device {

// A phase ends when `count` threads have arrived. The block must sync between init and first use.
class Barrier {
 public:
  FATATTN_DEVICE void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }

  FATATTN_DEVICE void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address())
                 : "memory");
  }

  // Counts as one arrival. racecheck does not see that it orders the other lanes too.
  FATATTN_DEVICE void arrive_as_warp() {
    __syncwarp();
    if (lane_id() == 0) arrive();
  }

  // One arrival, which comes when this thread's earlier cp.async copies have landed.
  FATATTN_DEVICE void arrive_when_copied() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Two arrivals: for this thread's stores, and for its copies. The form of cp.async.mbarrier that
  // raises the count itself would spare one, but synccheck miscounts it.
  FATATTN_DEVICE void arrive_when_stored_and_copied() {
    arrive_when_copied();
    arrive();
  }
  static constexpr int kArrivalsOfStoringWarp = 2 * kWarpSize;

  // Waits for the end of the latest phase whose number has this parity. On a new barrier, a wait
  // for parity 1 returns at once.
  FATATTN_DEVICE void wait(int parity) {
#define FATATTN_WAIT(how)                             \
  asm volatile("{ .reg .pred p; again: mbarrier." how \
               ".parity.shared.b64 p, [%0], %1; "     \
               "@!p bra again; }" ::"r"(address()),   \
               "r"(parity)                            \
               : "memory")
    if constexpr (kArch >= 90) {
      FATATTN_WAIT("try_wait");
    } else {
      FATATTN_WAIT("test_wait");
    }
#undef FATATTN_WAIT
  }

  // From sm_90.
  FATATTN_DEVICE void arrive_and_wait() {
    asm volatile(
        "{ .reg .b64 state; .reg .pred p; mbarrier.arrive.shared.b64 state, [%0]; "
        "again: mbarrier.try_wait.shared.b64 p, [%0], state; @!p bra again; }" ::"r"(address())
        : "memory");
  }

  FATATTN_DEVICE uint32_t address() const { return shared_address(&word_); }

 private:
  uint64_t word_;
};

// A place in a ring of stages, and the parity of the lap that it is on.
struct RingPlace {
  int stage = 0;
  int lap = 0;

  // By at most one lap.
  FATATTN_DEVICE void advance(int stages, int steps = 1) {
    stage += steps;
    if (stage >= stages) {
      stage -= stages;
      lap ^= 1;
    }
  }
};

template <int kStages>
struct Ring {
  Barrier filled[kStages], freed[kStages];

  FATATTN_DEVICE void init(int filling_arrivals, int reading_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].init(filling_arrivals);
      freed[stage].init(reading_warps * kWarpSize);
    }
  }

  FATATTN_DEVICE void wait_until_free(RingPlace place) { freed[place.stage].wait(place.lap ^ 1); }
  FATATTN_DEVICE void wait_until_filled(RingPlace place) { filled[place.stage].wait(place.lap); }
  FATATTN_DEVICE void release(RingPlace place) { freed[place.stage].arrive(); }
};

// The block's numbered barriers, for some of its warps. Number 0 is __syncthreads'.
FATATTN_DEVICE void sync_at(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

FATATTN_DEVICE void arrive_at(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

}  // namespace fatattn::device
