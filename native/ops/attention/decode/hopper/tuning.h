// What the Hopper kernel's cost model knows of a card. All but the bandwidth are from an H200.
#pragma once

#include "common/namespace.h"
#include "fatkernels/runtime/target.h"

namespace fatattn {

struct HopperTuning {
  float bytes_per_us;                 // of the card's memory
  float multiprocessor_bytes_per_us;  // that one can draw
  float instructions_per_us;          // of one multiprocessor
  float warp_instructions_per_us;     // of a warp that has nothing to compete with
  float latency_us;                   // of a tile, while memory is busy
  float warp_us;                      // that each warp of a block adds to its start
  float staging_us;                   // for each round of loading queries
  float cluster_us;                   // to combine parts through shared memory
  float workspace_us, part_us;        // to combine them through the workspace, and more for each
  float stream_k_us, turnover_us;     // to find a range, and to turn to each further request
};

constexpr HopperTuning hopper_tuning(float bytes_per_us) {
  return {
      .bytes_per_us = bytes_per_us,
      .multiprocessor_bytes_per_us = 60e3f,
      .instructions_per_us = 5000,
      .warp_instructions_per_us = 500,
      .latency_us = 1.4f,
      .warp_us = 0.1f,
      .staging_us = 1.0f,
      .cluster_us = 0.7f,
      .workspace_us = 2.0f,
      .part_us = 0.02f,
      .stream_k_us = 1.5f,
      .turnover_us = 1.5f,
  };
}

constexpr TuningRow<HopperTuning> kHopperTuning[] = {
    {.sm = 90, .values = hopper_tuning(3.14e6f)},
    {.sm = 90, .card = "H200", .values = hopper_tuning(4.64e6f)},
};

}  // namespace fatattn
