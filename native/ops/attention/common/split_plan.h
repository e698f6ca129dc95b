// How many parts a pass cuts its keys into.
#pragma once

#include "ops/attention/common/workspace.h"

namespace fatattn {

// In any one request of up to `queries` query tokens, if the caller's word holds.
int64_t most_tiles(const AttentionProblem& problem, int64_t queries);

// Applies `splits` or `batch_invariant`; false if neither is set.
bool split_as_asked(const Pass& pass, const TunedTarget& target, KeySplit& split);

// Cuts every request into up to `wanted` splits, as far as its length and the workspace allow.
void plan_split_kv(const AttentionProblem& problem, const TunedTarget& target, int64_t wanted,
                   KeySplit& split);

// The ranges that fill `most` resident places. Where it idles few of them, the count is matched to
// the batch, so that equal requests are cut alike or not at all.
int stream_k_ranges(int64_t batch, int most);

struct SplitLimits {
  int most_parts;       // that can be resident, over the whole batch; zero to cut nothing
  int64_t most_splits;  // of one request
  int min_tiles, segment_cost;
};

// By stream-K or by split-KV, whichever balances the batch.
void split_freely(const Pass& pass, const TunedTarget& target, SplitLimits limits, KeySplit& split);

}  // namespace fatattn
