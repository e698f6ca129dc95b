// How many parts a pass cuts its keys into.
#pragma once

#include "ops/attention/common/gangs.h"
#include "ops/attention/common/workspace.h"

namespace fatattn {

// In any one request of up to `queries` query tokens, if the caller's word holds.
int64_t most_tiles(const AttentionProblem& problem, int64_t queries);

// Applies `splits` or `batch_invariant`; false if neither is set. A kernel that has stream-K gives
// the ranges that can be resident, and what a segment costs it.
bool split_as_asked(const Pass& pass, const TunedTarget& target, KeySplit& split, int ranges = 0,
                    int segment_cost = 0);

// Cuts every request into up to `wanted` splits, as far as its length and the workspace allow.
void plan_split_kv(const AttentionProblem& problem, const TunedTarget& target, int64_t wanted,
                   KeySplit& split);

// The ranges that fill `most` resident places. Where it idles few of them, the count is matched to
// the batch, so that equal requests are cut alike or not at all.
int stream_k_ranges(int64_t batch, int most);

struct SplitLimits {
  int most_parts;       // that can be resident, over the whole batch
  int64_t most_splits;  // of one request
  int min_tiles, segment_cost, snap;
};

// By stream-K or by split-KV, whichever balances the batch.
void split_freely(const Pass& pass, const TunedTarget& target, SplitLimits limits, KeySplit& split);

// With no lines yet.
GangPlan tiling_of(const AttentionProblem& problem, int block_rows, int tile_keys);

// As the keys that a block could have gone through instead.
struct GangCosts {
  int item, combine, snap, least_part;
};

// Gives `plan` up to `places`, or none if the card, the workspace or 32 bits are too small for the
// lines. Returns the floats in a slot.
int32_t plan_gangs(const Pass& pass, const TunedTarget& target, int places, GangCosts costs,
                   GangPlan& plan);

}  // namespace fatattn
