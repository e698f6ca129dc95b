// Chooses kernels. It is a pure function of the problem, the build, the device and the options, and
// the size query, the explanation and the launch all use it.
#pragma once

#include <variant>

#include "fatkernels/runtime/target.h"
#include "ops/attention/mla/tcgen05_params.h"
#include "ops/attention/prefill/params.h"

namespace fatattn {

struct Pass;

// An attention kernel family on one tier.
struct Candidate {
  Group group;
  Tier tier;
  // Why it cannot take the pass, as static text; null if it can.
  const char* (*refusal)(const AttentionProblem&, const Target&, const Pass&);
  void (*configure)(const AttentionProblem&, const Target&, Pass&);
  std::string (*variant_name)(int variant);
};

constexpr int kAttentionCandidateCount = 5;

struct PrefillPlan {
  PrefillConfig config;
  Launch summarize, join;  // before and after the kernel; with no blocks if not needed
  bool deals_items;        // by a counter in the workspace
};

// One kernel's part of a call: the requests whose query counts lie in the split's range.
struct Pass {
  const Candidate* candidate;
  struct Refusal {
    Group group;
    const char* reason;
  } refusals[kAttentionCandidateCount];  // of the better candidates; the rest have no reason
  bool is_short;                         // its requests are on the decode side of the crossover
  Overrides overrides;
  Launch launch;
  KeySplit split;
  std::variant<DecodeConfig, PrefillSimtConfig, PrefillPlan, MlaConfig, Tcgen05Config> config;
};

// A packed batch may hold single tokens, short requests and long ones, and takes a pass for each.
struct Decision {
  Pass passes[3];
  int pass_count;
  Launch padding;  // with no blocks if not needed
  uint64_t workspace_bytes;
  uint64_t indices_offset;  // in the workspace, for tcgen05
  const char* fallback;     // why tensor cores that could have served do not; null if they do
  const TunedRow* row;      // for the last pass; may be null
};

// Throws if no kernel may run.
Decision select_attention(const AttentionProblem& problem, const Target& target);

// The cache operations have one kernel each, which takes every problem.
Launch select_cache(CacheVariant variant, int64_t units, const Target& target);

}  // namespace fatattn
