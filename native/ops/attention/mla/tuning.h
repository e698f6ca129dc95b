// The settings of the MLA kernels, by architecture.
#pragma once

#include "common/namespace.h"
#include "fatkernels/runtime/target.h"

namespace fatattn {

struct MlaPartCosts {
  int least_keys;    // of a part
  int segment_keys;  // that a block could have read while it turns to another request
  int snap_keys;     // a shorter end of a request is not cut off
};

struct MlaTuning {
  int pipeline_keys;                 // on mma.sync; with more, the first tile only comes later
  int mma_rows;                      // up to which mma.sync is quicker than wgmma
  MlaPartCosts few_rows, many_rows;  // up to 32 in a block, and more
  int most_splits;    // of one request; just past a power of two, combining them costs double
  int prefetch_keys;  // while a block plans; more would hold up its first loads
};

constexpr MlaTuning kLatent{
    .pipeline_keys = 96,
    .mma_rows = 16,
    .few_rows = {.least_keys = 96, .segment_keys = 192, .snap_keys = 32},
    .many_rows = {.least_keys = 192, .segment_keys = 320, .snap_keys = 128},
    .most_splits = 128,
    .prefetch_keys = 32,
};

constexpr TuningRow<MlaTuning> kMlaTuning[] = {
    {.sm = 90, .values = kLatent},
};

}  // namespace fatattn
