// The settings of the tensor-core prefill kernels, by architecture.
#pragma once

#include <iterator>

#include "common/namespace.h"
#include "fatkernels/runtime/target.h"
#include "ops/attention/prefill/params.h"
#include "tuning/cards.h"

namespace fatattn {

// Costs are given as the keys that a block could have gone through instead.
struct PrefillTuning {
  int mma_warps[std::size(kPrefillMmaVariants)];  // by variant; shared memory may cut it
  int cached_megabytes;  // of keys and values, for the blocks that run together
  int item_keys;         // to start and finish an item
  int combine_keys;
  int gang_keys;  // to turn to another gang
  int cut_keys;   // further, for a call that is shared out by gangs
  int snap_keys;  // a shorter end of a gang is not cut off
  int min_part_keys;
};

constexpr PrefillTuning kPrefill{
    .mma_warps = {4, 4, 4, 4, 4, 4, 4, 8, 8, 4, 4, 4, 4},
    .cached_megabytes = 16,
    .item_keys = 192,
    .combine_keys = 384,
    .gang_keys = 320,
    .cut_keys = 1024,
    .snap_keys = 192,
    .min_part_keys = 256,
};

constexpr PrefillTuning derived_prefill(const CardFacts& card) {
  PrefillTuning row = kPrefill;
  row.cached_megabytes = ceil_div(row.cached_megabytes * card.l2_megabytes, kH100.l2_megabytes);
  // A block that is alone on its multiprocessor takes the warps of two.
  for (int index = 0; index < int(std::size(row.mma_warps)); ++index) {
    const int bytes = mma_shared_bytes(index, kPrefillMmaVariants[index].dim, kFewestPrefillWarps);
    if (2 * bytes > card.shared_kilobytes << 10) row.mma_warps[index] = kMostPrefillWarps;
  }
  return row;
}

constexpr TuningRow<PrefillTuning> kPrefillTuning[] = {
    {.sm = 75, .values = derived_prefill(kT4)},       {.sm = 80, .values = derived_prefill(kA100)},
    {.sm = 86, .values = derived_prefill(kRtx3090)},  {.sm = 87, .values = derived_prefill(kOrin)},
    {.sm = 89, .values = derived_prefill(kRtx4090)},  {.sm = 90, .values = kPrefill},
    {.sm = 120, .values = derived_prefill(kRtx5090)},
};

}  // namespace fatattn
