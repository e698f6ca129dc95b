// A call of CUTLASS's MLA kernel for the sm_100 family, in plain terms.
//
// That kernel trusts its lengths and pages, and deadlocks or writes nothing when a split is empty.
// So a kernel of ours first writes, for each request, a clamped length, a count of splits of which
// none is empty, and a page table that is padded to whole tiles.
#pragma once

#include "fatkernels/ptx/variants.h"
#include "ops/attention/mla/params.h"

namespace fatattn {

constexpr int kTcgen05Heads = 128, kTcgen05Keys = 128, kMostTcgen05Splits = 256;

// In elements.
struct Tcgen05Array {
  char* data;
  int64_t row_stride;    // between heads, or between tokens
  int64_t outer_stride;  // between requests, or between pages
};

struct Tcgen05Config {
  Tcgen05Array q, q_rope, cache, k_rope;
  int32_t table_width;  // zero for an unpaged cache
  int32_t multiprocessors;

  // In the workspace, in this order. The reduction divides by its own copies, which are never zero.
  int32_t *lengths, *splits, *reduced_lengths, *reduced_splits;
  float* spare_lse;  // without one, CUTLASS leaves out the LSE of its partial results too
  int32_t* table;

  static constexpr int kWordsPerRequest = 4 + kTcgen05Heads;

  void place(void* memory, int64_t batch) {
    lengths = static_cast<int32_t*>(memory);
    splits = lengths + batch;
    reduced_lengths = splits + batch;
    reduced_splits = reduced_lengths + batch;
    spare_lse = reinterpret_cast<float*>(reduced_splits + batch);
    table = lengths + kWordsPerRequest * batch;
  }
};

using Tcgen05Params = AttentionParams<Tcgen05Config>;

// What a plan keeps.
struct Tcgen05State {
  Tcgen05Config config;
  uint64_t tables_offset;  // in the workspace
};

// CUTLASS gives each of `wanted` splits equally many tiles. This is how many of them then have any.
FK_HD int32_t filled_splits(int32_t keys, int32_t wanted) {
  const int32_t tiles = ceil_div(keys, kTcgen05Keys);
  return tiles ? ceil_div(tiles, ceil_div(tiles, wanted)) : 0;
}

// These groups need host code to launch them, so each variant is a Stream::Launcher.
template <int (*kLaunch)(const Tcgen05Params&, void* stream)>
int by_host(const void* params, void* stream) {
  return kLaunch(*static_cast<const Tcgen05Params*>(params), stream);
}

// In the main groups, a variant is is_bf16.
enum Tcgen05Auxiliary { kPrepareRequests, kReduceSplits };

}  // namespace fatattn
