#include "ops/attention/select.h"

#include "fatkernels/runtime/error.h"
#include "ops/attention/common/kernel.h"
#include "ops/attention/common/split_plan.h"
#include "ops/cache/padding.h"

namespace fatattn {
namespace {

const char* refusal_of(const Candidate& candidate, const AttentionProblem& problem,
                       const Target& target, const Pass& pass) {
  if (candidate.tier == Tier::kWgmma && pass.overrides.tier == Tier::kMma &&
      !refusal_of(candidate_of(problem, kBroadestCandidate), problem, target, pass)) {
    return "the tuning file prefers the mma tier";
  }
  return target.refusal(candidate.group, candidate.tier, candidate.refusal(problem, target, pass));
}

void choose(const AttentionProblem& problem, const Target& target, Pass& pass) {
  for (int i = 0; i < kAttentionCandidateCount; ++i) {
    const Candidate& candidate = candidate_of(problem, i);
    pass.refusals[i] = {candidate.group, refusal_of(candidate, problem, target, pass)};
    if (pass.refusals[i].reason) continue;
    pass.candidate = &candidate;
    candidate.configure(problem, target, pass);
    return;
  }
  std::string reasons;
  for (int i = 0; i < kAttentionCandidateCount; ++i) {
    const Candidate& candidate = candidate_of(problem, i);
    if (!target.allows(candidate.tier)) continue;
    reasons += concat(" ", target.build[candidate.group].name, ": ", pass.refusals[i].reason, ".");
  }
  target.fail_without_kernel(name_of(operation_of(problem)), reasons);
}

// A forced tier, a card without tensor-core kernels and an fp32 cache are meant for SIMT.
const char* fallback_of(const AttentionProblem& problem, const Target& target, const Pass& pass) {
  const bool expected_tensor_cores = target.expects_tensor_cores() && !has_f32_cache(problem);
  return expected_tensor_cores && pass.candidate->tier == Tier::kSimt
             ? pass.refusals[kBroadestCandidate].reason
             : nullptr;
}

// The decode kernel reads the cache again for every 32 rows, so a large group crosses over sooner.
int most_decode_queries(const AttentionProblem& problem, const Target& target,
                        const Overrides& overrides) {
  if (problem.is_latent ||
      refusal_of(candidate_of(problem, kBroadestCandidate), problem, target, {})) {
    return kStepQueries;
  }
  const PrefillTuning& tuning = target.tuning.prefill;
  const Type type = working_type(problem);
  const bool converts = problem.q.layout.format != type || problem.k.layout.format != type ||
                        problem.v.layout.format != type;
  const int rows = value_or(overrides.crossover_rows,
                            converts ? tuning.converted_crossover_rows : tuning.crossover_rows);
  const int queries = fk::clamp(rows / problem.group, 1, kMostDecodeRows);
  // Beside prompts, most short requests have one token, and further blocks of rows would stand
  // idle.
  const bool may_be_mixed =
      target.options.batch_invariant || (problem.cu_seqlens_q && problem.likely_queries > queries);
  return may_be_mixed ? fk::clamp(kMostDecodeRows / problem.group, 1, kStepQueries) : queries;
}

// Beside a prompt over a cache, most requests have one token. A kernel with rows for more would
// be slower for them, so they get a pass of their own.
int fewest_decode_queries(const AttentionProblem& problem, const Target& target) {
  if (problem.cu_seqlens_k || problem.batch == 1 || target.options.batch_invariant)
    return kStepQueries;
  return fk::max(kDecodeMmaVariants[0].rows / problem.group, 1);
}

}  // namespace

Decision select_attention(const AttentionProblem& problem, const Target& target) {
  Decision decision{};
  if (problem.zeroes_padding)
    decision.padding = select_cache(kPaddingVariant, PaddingProblem(problem).units(), target);
  if (problem.is_empty()) return decision;
  decision.indices_offset = partials_offset(problem) + partial_bytes(problem, target);
  decision.workspace_bytes = decision.indices_offset + tcgen05_index_bytes(problem, target);

  decision.row = target.tuned_row(problem);
  const Overrides overrides = decision.row ? decision.row->overrides : Overrides{};

  const int64_t crossover = most_decode_queries(problem, target, overrides);
  const auto add_pass = [&](int64_t min_queries, int64_t queries) {
    Pass& pass = decision.passes[decision.pass_count++];
    const bool is_last = queries == problem.likely_queries;
    pass.is_short = queries <= crossover;
    if (is_last) pass.overrides = overrides;
    pass.split.min_queries = min_queries;
    pass.split.max_queries = is_last ? problem.max_queries : queries;
    pass.split.planned_queries = queries;
    pass.split.record_floats = KeySplit::floats_per_record(problem.value_dim());
    pass.split.slot_floats = queries * problem.heads * pass.split.record_floats;
    choose(problem, target, pass);
    if (!decision.fallback) decision.fallback = fallback_of(problem, target, pass);
  };
  if (problem.cu_seqlens_q && problem.likely_queries > crossover) {
    const int64_t fewest = fewest_decode_queries(problem, target);
    if (fewest < crossover) add_pass(1, fewest);
    add_pass(fewest < crossover ? fewest + 1 : 1, crossover);
    add_pass(crossover + 1, problem.likely_queries);
  } else {
    add_pass(1, problem.likely_queries);
  }

  target.check_strict(name_of(operation_of(problem)), decision.fallback);
  return decision;
}

Launch select_cache(CacheVariant variant, int64_t units, const Target& target) {
  const int64_t most = int64_t{256} * target.device.multiprocessors;  // the kernel loops
  return {Group::cache_simt, variant, fk::min(ceil_div(units, kCacheThreads), most), kCacheThreads,
          0};
}

}  // namespace fatattn
