// The settings of the tensor-core prefill kernels, by architecture.
#pragma once

#include "common/namespace.h"
#include "fatkernels/runtime/target.h"

namespace fatattn {

// Costs are given as the keys that a block could have gone through instead.
struct PrefillTuning {
  int mma_warps[8];      // by variant; shared memory may cut it
  int cached_megabytes;  // of keys and values, for the blocks that run together
  int item_keys;         // to start and finish an item
  int combine_keys;
  int gang_keys;  // to turn to another gang
  int cut_keys;   // further, for a call that is shared out by gangs
  int snap_keys;  // a shorter end of a gang is not cut off
  int min_part_keys;
};

constexpr PrefillTuning kPrefill{
    .mma_warps = {4, 4, 4, 4, 4, 4, 8, 8},
    .cached_megabytes = 16,
    .item_keys = 192,
    .combine_keys = 384,
    .gang_keys = 320,
    .cut_keys = 1024,
    .snap_keys = 192,
    .min_part_keys = 256,
};
constexpr PrefillTuning kSmallPrefill{
    .mma_warps = {4, 4, 8, 4, 4, 4, 4, 4},
    .cached_megabytes = 4,
    .item_keys = 192,
    .combine_keys = 384,
    .gang_keys = 320,
    .cut_keys = 1024,
    .snap_keys = 192,
    .min_part_keys = 256,
};

constexpr TuningRow<PrefillTuning> kPrefillTuning[] = {
    {.sm = 61, .values = kPrefill}, {.sm = 75, .values = kSmallPrefill},
    {.sm = 80, .values = kPrefill}, {.sm = 86, .values = kSmallPrefill},
    {.sm = 87, .values = kPrefill}, {.sm = 89, .values = kSmallPrefill},
    {.sm = 90, .values = kPrefill}, {.sm = 120, .values = kSmallPrefill},
};

}  // namespace fatattn
