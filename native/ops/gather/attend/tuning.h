// The settings of the gathering kernels, by architecture.
#pragma once

#include "common/line.h"
#include "fatkernels/runtime/target.h"

namespace fatattn {

struct GatherTuning {
  int mma_rows;           // up to which mma.sync is quicker than wgmma
  int cluster_gain_keys;  // that a block reads in the time that a merge in a cluster saves
  LineCosts on_simt, on_mma, on_wgmma;
};

constexpr TuningRow<GatherTuning> kGatherTuning[] = {
    {.sm = 90,
     .values = {.mma_rows = 16,
                .cluster_gain_keys = 256,
                .on_simt = {.overhead_keys = 16, .least_keys = 64, .snap_keys = 16},
                .on_mma = {.overhead_keys = 128, .least_keys = 64, .snap_keys = 32},
                .on_wgmma = {.overhead_keys = 144, .least_keys = 144, .snap_keys = 96}}},
};

}  // namespace fatattn
