#include "dispatch/select.h"

#include "core/error.h"
#include "dispatch/candidates.h"
#include "dispatch/split_plan.h"

namespace fatattn {
namespace {

const char* refusal(const Candidate& candidate, const AttentionProblem& problem,
                    const Target& target, const Pass& pass) {
  const KernelGroup& group = target.build[candidate.group];
  if (!has_tier(target.sm, candidate.tier)) return "this GPU lacks its instructions";
  if (const char* reason = candidate.refusal(problem, target, pass)) return reason;
  if (!target.image(candidate.group)) {
    return "this build has no code for it on this GPU; rebuild with the GPU in CUDA_ARCHS and "
           "its family in FATATTN_KERNELS";
  }
  if (!group.is_verified && !target.options.allow_unverified) {
    return "it has never been run on any GPU; set allow_unverified to try it";
  }
  return nullptr;
}

[[noreturn]] void fail_without_kernel(const Target& target, const Pass& pass) {
  const Tier tier = target.options.tier;
  std::string reasons;
  for (int i = 0; i < kAttentionCandidateCount; ++i) {
    const Candidate& candidate = *kAttentionCandidates[i];
    if (tier != Tier::kAny && candidate.tier != tier) continue;
    reasons += concat(" ", target.build[candidate.group].name, ": ", pass.refusals[i], ".");
  }
  fail(FATATTN_ERROR_NO_KERNEL, "no attention kernel",
       tier == Tier::kAny ? "" : concat(" of the forced tier '", name_of(tier), "'"),
       " takes this call on sm_", target.sm, ".",
       reasons.empty() ? " Attention has no kernel on that tier." : reasons);
}

void choose(const AttentionProblem& problem, const Target& target, Pass& pass) {
  const Tier forced = target.options.tier;
  for (int i = 0; i < kAttentionCandidateCount; ++i) {
    const Candidate& candidate = *kAttentionCandidates[i];
    pass.refusals[i] = forced != Tier::kAny && candidate.tier != forced
                           ? "another tier is forced"
                           : refusal(candidate, problem, target, pass);
    if (pass.refusals[i]) continue;
    pass.candidate = &candidate;
    candidate.configure(problem, target, pass);
    return;
  }
  fail_without_kernel(target, pass);
}

// A forced tier, a card without tensor-core kernels and an fp32 cache are meant for SIMT.
const char* fallback_of(const AttentionProblem& problem, const Target& target, const Pass& pass) {
  const bool expected_tensor_cores = target.options.tier == Tier::kAny &&
                                     has_tier(target.sm, Tier::kMma) && !has_f32_cache(problem);
  return expected_tensor_cores && pass.candidate->tier == Tier::kSimt ? pass.refusals[0] : nullptr;
}

}  // namespace

Target::Target(const Build& kernels, const Device& card, const Options& wishes)
    : build(kernels),
      device(card),
      options(wishes),
      sm(wishes.as_arch ? wishes.as_arch : card.sm),
      shared_bytes_per_block(card.shared_bytes_per_block),
      shared_bytes_per_multiprocessor(card.shared_bytes_per_multiprocessor),
      tuning(tuning_for(sm)) {
  if (!loadable_image(build.targets(), card)) {
    fail(FATATTN_ERROR_NO_KERNEL, "this build of fatattn has no code for ", card.name, " (sm_",
         card.sm, card.runs_only_ptx ? ", with CUDA_FORCE_PTX_JIT set" : "", "). It was built for ",
         build.targets().empty() ? "the CPU alone" : names_of(build.targets()),
         ". Rebuild it with CUDA_ARCHS=", card.sm, ".");
  }
  if (sm > card.sm) {
    bad_value("as_arch is sm_", sm, ", which is newer than ", card.name, " (sm_", card.sm,
              "); it can only name a lesser card");
  }
  if (sm < card.sm) {
    const Device lesser = typical_device(sm);
    shared_bytes_per_block = smaller(shared_bytes_per_block, lesser.shared_bytes_per_block);
    shared_bytes_per_multiprocessor =
        smaller(shared_bytes_per_multiprocessor, lesser.shared_bytes_per_multiprocessor);
  }
}

Decision select_attention(const AttentionProblem& problem, const Target& target) {
  Decision decision{};
  if (problem.is_empty()) return decision;
  decision.workspace_bytes = workspace_bound(problem, target);

  const auto add_pass = [&](int64_t min_queries, int64_t max_queries) {
    Pass& pass = decision.passes[decision.pass_count++];
    pass.split.min_queries = min_queries;
    pass.split.max_queries = max_queries;
    pass.split.record_floats = KeySplit::floats_per_record(problem.value_dim());
    pass.split.slot_floats = max_queries * problem.heads * pass.split.record_floats;
    choose(problem, target, pass);
    if (!decision.fallback) decision.fallback = fallback_of(problem, target, pass);
  };
  const int64_t crossover = target.tuning.decode_max_queries;
  if (problem.cu_seqlens_q && problem.max_queries > crossover) {
    add_pass(1, crossover);
    add_pass(crossover + 1, problem.max_queries);
  } else {
    add_pass(1, problem.max_queries);
  }

  if (decision.fallback && target.options.strict) {
    fail(FATATTN_ERROR_NO_KERNEL, "strict is on, and attention would fall back to the simt tier. ",
         "The tensor-core kernel was refused: ", decision.fallback, ".");
  }
  return decision;
}

Launch select_cache(CacheVariant variant, int64_t units, const Target& target) {
  const int64_t most = int64_t{256} * target.device.multiprocessors;  // the kernel loops
  return {Group::cache_simt, variant, smaller(ceil_div(units, kCacheThreads), most), kCacheThreads,
          0};
}

}  // namespace fatattn
