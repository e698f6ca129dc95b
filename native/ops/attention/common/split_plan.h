// How many parts a pass cuts its keys into, and the workspace that those need.
#pragma once

#include "ops/attention/select.h"

namespace fatattn {

// No tuning row may pass these, so that a queried workspace stays large enough.
constexpr int kMostBlocksPerMultiprocessor = 4;
constexpr int kMostDecodeRows = 32;
constexpr int kStepQueries =
    8;  // the most that a short request has, beside prompts or when invariant

// A workspace is a counter, a summary if there is a mask, and then partial results.
constexpr int kCounterBytes = 256;
constexpr int kMaskSummaryBytes = 1 << 20;

// In any one request of up to `queries` query tokens, if the caller's word holds.
int64_t most_tiles(const AttentionProblem& problem, int64_t queries);

// Applies `splits` or `batch_invariant`; false if neither is set.
bool split_as_asked(const AttentionProblem& problem, const Target& target, Pass& pass);

// Cuts every request into up to `wanted` splits, as far as its length and the workspace allow.
void plan_split_kv(const AttentionProblem& problem, const Target& target, int64_t wanted,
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
void split_freely(const AttentionProblem& problem, const Target& target, SplitLimits limits,
                  Pass& pass);

// Enough for every kernel and tuning, and it never shrinks as the batch or the lengths grow.
uint64_t partial_bytes(const AttentionProblem& problem, const Target& target);

inline int partials_offset(const AttentionProblem& problem) {
  return kCounterBytes + (problem.mask ? kMaskSummaryBytes : 0);
}

}  // namespace fatattn
