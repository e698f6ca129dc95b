// Chooses kernels. It is a pure function of the problem, the build, the device and the options, and
// the size query, the explanation and the launch all use it.
#pragma once

#include <variant>

#include "core/kernel_shapes.h"
#include "dispatch/options.h"
#include "dispatch/registry.h"
#include "dispatch/tuning.h"

namespace fatattn {

// The GPU as selection sees it: the card's images, under the limits that `as_arch` sets.
struct Target {
  const Build& build;
  const Device& device;
  Options options;
  int sm;
  int shared_bytes_per_block, shared_bytes_per_multiprocessor;
  const Tuning& tuning;

  // Throws if the build has no code for the card, or `as_arch` is not a lesser one.
  Target(const Build& kernels, const Device& card, const Options& wishes);

  const Image* image(Group group) const { return loadable_image(build[group].images, device); }
};

struct Launch {
  Group group;
  int variant;
  int64_t blocks;
  int threads;
  int shared_bytes;
};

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

constexpr int kAttentionCandidateCount = 3;

// One kernel's part of a call: the requests whose query counts lie in the split's range.
struct Pass {
  const Candidate* candidate;
  const char* refusals[kAttentionCandidateCount];  // of the better candidates
  Launch launch;
  KeySplit split;
  std::variant<DecodeShape, PrefillShape> shape;
};

// A packed batch may hold both short and long requests, and then takes a pass for each kind.
struct Decision {
  Pass passes[2];
  int pass_count;
  uint64_t workspace_bytes;
  const char* fallback;  // why tensor cores that could have served do not; null if they do
};

// Throws if no kernel may run.
Decision select_attention(const AttentionProblem& problem, const Target& target);

// The cache operations have one kernel each, which takes every problem.
Launch select_cache(CacheVariant variant, int64_t units, const Target& target);

}  // namespace fatattn
