// The settings of the MLA kernels, by architecture.
#pragma once

#include "common/namespace.h"
#include "fatkernels/runtime/target.h"

namespace fatattn {

struct MlaTuning {
  int pipeline_keys;  // on mma.sync; with more, the first tile only comes later
  int mma_rows;       // up to which mma.sync is quicker than wgmma
  int min_part_keys;  // for up to 32 rows
  int segment_keys;   // that a block could have read while it turns to another request
  int gang_keys;      // the same, with all of its rows
  int snap_keys;      // a shorter end of a gang is not cut off
  int most_splits;    // of one request; just past a power of two, combining them costs double
  int prefetch_keys;  // before the first loads; more would hold those up
};

constexpr MlaTuning kLatent{
    .pipeline_keys = 96,
    .mma_rows = 16,
    .min_part_keys = 96,
    .segment_keys = 96,
    .gang_keys = 160,
    .snap_keys = 128,
    .most_splits = 128,
    .prefetch_keys = 32,
};

constexpr TuningRow<MlaTuning> kMlaTuning[] = {
    {.sm = 90, .values = kLatent},
};

}  // namespace fatattn
