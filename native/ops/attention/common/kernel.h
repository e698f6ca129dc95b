// What an attention kernel is given, and what it plans.
#pragma once

#include "ops/attention/common/params.h"
#include "ops/attention/features.h"
#include "tuning/tuned_target.h"

namespace fatattn {

// One kernel's part of a call: the requests whose counts of queries lie in a range.
struct Pass {
  const AttentionProblem& problem;
  int64_t min_queries = 0, max_queries = 0;
  int64_t planned_queries = 0;  // the most that the caller's hint expects
  bool is_short = false;        // its requests are on the decode side of the crossover
  Overrides overrides{};
  bool is_spill = false;  // it runs only if the slabs of the pass before it could not hold the keys

  // For a kernel that sees the problem in another form.
  Pass over(const AttentionProblem& rewritten) const {
    return {rewritten, min_queries, max_queries, planned_queries, is_short, overrides};
  }
};

template <class Use>
void features_of(const Pass& pass, Use use) {
  features_of(pass.problem, use);
}

struct PassPlan : Plan {
  KeySplit split{};
  int gang_places = 0;  // if the kernel may share its work out by gangs instead
  int slab_rounds = 0;  // see prefill/slabs.h
  bool may_spill = false;
  bool uses_mail = false;  // see decode/hopper/mail.cuh

  // With the keys in one part.
  explicit PassPlan(const Pass& pass) {
    split.parts = Divisor(1);
    split.min_queries = pass.min_queries;
    split.max_queries = pass.max_queries;
    split.planned_queries = pass.planned_queries;
    split.record_floats = KeySplit::floats_per_slot_record(pass.problem.value_dim());
    split.slot_floats = pass.planned_queries * pass.problem.heads * split.record_floats;
  }
};

using AttentionKernel = Kernel<Pass, TunedTarget, PassPlan>;

}  // namespace fatattn
