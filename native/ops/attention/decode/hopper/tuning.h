// What the Hopper kernel's cost model knows of a card. All but the bandwidth are a least-squares
// fit to 4,000 timings on an H200, of 300 shapes in every layout; it is within about 10% of them.
#pragma once

#include "common/namespace.h"
#include "fatkernels/runtime/target.h"

namespace fatattn {

struct HopperTuning {
  float bytes_per_us;                  // of the card's memory
  float multiprocessor_bytes_per_us;   // that one can draw
  float instructions_per_us;           // of one multiprocessor
  float warp_instructions_per_us;      // of a warp that has nothing to compete with
  float latency_us;                    // of a tile, while memory is busy
  float start_us, warp_us;             // and more for each warp of a multiprocessor
  float sharing_us;                    // where blocks share one
  float sharing_loss, unpacking_loss;  // shares of the streaming time
  float publishing_us;                 // of 1,024 sums
  float merging_us, set_us;        // for each round of four sums a thread, and more for each set
  float mail_us, letter_us;        // and more for each 128 sums that an owner gets
  float counter_us, task_us;       // and more for each round of loads
  float stream_k_us, turnover_us;  // to find a range, and to turn to each further request
};

constexpr HopperTuning hopper_tuning(float bytes_per_us) {
  return {
      .bytes_per_us = bytes_per_us,
      .multiprocessor_bytes_per_us = 100e3f,
      .instructions_per_us = 5000,
      .warp_instructions_per_us = 650,
      .latency_us = 0.65f,
      .start_us = 2.9f,
      .warp_us = 0.05f,
      .sharing_us = 0.63f,
      .sharing_loss = 0.025f,
      .unpacking_loss = 0.15f,
      .publishing_us = 0.78f,
      .merging_us = 0.38f,
      .set_us = 0.012f,
      .mail_us = 0.65f,
      .letter_us = 0.065f,
      .counter_us = 1.15f,
      .task_us = 1.6f,
      .stream_k_us = 1.65f,
      .turnover_us = 1.3f,
  };
}

constexpr TuningRow<HopperTuning> kHopperTuning[] = {
    {.sm = 90, .values = hopper_tuning(3.05e6f)},
    {.sm = 90, .card = "H200", .values = hopper_tuning(4.45e6f)},
};

}  // namespace fatattn
