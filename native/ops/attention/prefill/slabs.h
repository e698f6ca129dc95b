// Every block of rows reads the same keys. With many blocks, a cache that must be converted or
// gathered is therefore copied once, as plain rows in the working type, and they read that.
//
// The copy is a slab of bounded size in the workspace. A call takes rounds, each of some KV heads
// of some requests. Only the device may know whether a round's keys fit. If they do not, they
// spill: the rounds do nothing useful, and one more launch reads the cache in place.
#pragma once

#include "ops/attention/common/kernel.h"
#include "ops/attention/prefill/params.h"

namespace fatattn {

struct Slabs {
  int32_t rounds;              // zero if the cache is read in place
  int32_t requests, kv_heads;  // in a round
  int32_t tokens;              // that each head has room for
  bool trims;                  // keys to the left of the window are left out
  bool may_spill;
  uint64_t offset;  // in the workspace

  Slabs() = default;
  // `gathers_slowly` if the kernel has a quicker way to load plain rows than small pages.
  Slabs(const Pass& pass, const TunedTarget& target, bool gathers_slowly);

  // A round's part of the call.
  AttentionProblem source(const AttentionProblem& whole, int round) const;

  // These take a round's source. While planning, the workspace is null.
  SlabTarget target(const AttentionProblem& source, void* workspace, int round) const;
  AttentionProblem over_slab(const AttentionProblem& source, const SlabTarget& target) const;

  // Of warps that fill a slab.
  int64_t tasks(const AttentionProblem& source) const;

  const int32_t* has_spilled(void* workspace) const;
};

// What a prefill plan keeps.
struct PrefillState {
  PrefillConfig config;
  Slabs slabs;
  int summary_blocks, slab_blocks;
  bool deals_items;  // by a counter in the workspace
};

}  // namespace fatattn
