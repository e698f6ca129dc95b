// Chooses a kernel. It is a pure function of the problem, the build, the device and the policy, so
// a size query, an explanation and a launch all agree.
#pragma once

#include "fatkernels/runtime/error.h"
#include "fatkernels/runtime/kernel.h"

namespace fk {

// As static text; null if the kernel can run the problem.
template <class K>
const char* refusal_of(const KernelList<K>& list, const K& kernel,
                       const typename K::Problem& problem, const typename K::Target& target) {
  if (const char* veto = list.veto ? list.veto(kernel, problem, target) : nullptr) return veto;
  if (!target.allows(kernel.tier)) return "another tier is forced";
  if (!kernel.runs_on(target.sm)) return "this GPU lacks its instructions";
  if (const char* own = kernel.refusal ? kernel.refusal(problem, target) : nullptr) return own;
  if (const char* unlisted = feature_refusal(problem, kernel.features)) return unlisted;
  if (!target.image(kernel.group)) {
    return "this build has no code for it on this GPU; rebuild with the GPU in CUDA_ARCHS"
#ifdef FK_FAMILIES_SETTING
           " and its family in " FK_FAMILIES_SETTING
#endif
        ;
  }
  if (!target.build[kernel.group].is_verified && !target.policy.allow_unverified)
    return "it has never been run on any GPU; set allow_unverified to try it";
  return nullptr;
}

template <class K>
struct Selection {
  const K* kernel;
  typename K::Plan plan;
  const char* fallback = nullptr;  // why tensor cores that could have served do not

  std::string name(const Build& build) const {
    const char* group = build[plan.main().group].name;
    if (!kernel->variant_name) return group;
    return concat(group, "_", kernel->variant_name(plan.main().variant));
  }

  void launch(const typename K::Problem& problem, void* workspace, gpu::Stream& stream) const {
    kernel->launch(problem, plan, workspace, stream);
  }
};

template <class K>
[[noreturn]] void fail_without_kernel(const KernelList<K>& list, const typename K::Problem& problem,
                                      const typename K::Target& target) {
  std::string reasons;
  for (const K* kernel : list.kernels) {
    if (!target.allows(kernel->tier)) continue;
    reasons += concat(" ", target.build[kernel->group].name, ": ",
                      refusal_of(list, *kernel, problem, target), ".");
  }
  const Tier tier = target.policy.tier;
  fail(Status::kNoKernel, "no ", list.operation, " kernel",
       tier == Tier::kAny ? "" : concat(" of the forced tier '", name_of(tier), "'"),
       " takes this call on sm_", target.sm, ".",
       reasons.empty() ? " It has no kernel on that tier." : reasons);
}

// For a problem that got the simt tier.
template <class K>
const char* fallback_of(const KernelList<K>& list, const typename K::Problem& problem,
                        const typename K::Target& target) {
  const K* broadest = list.broadest;
  for (const K* kernel : list.kernels) {
    if (!list.broadest && kernel->tier > Tier::kSimt && kernel->runs_on(target.sm))
      broadest = kernel;
  }
  const bool expects_tensor_cores =
      broadest && target.policy.tier == Tier::kAny && broadest->runs_on(target.sm) &&
      !(list.is_meant_for_simt && list.is_meant_for_simt(problem, target));
  return expects_tensor_cores ? refusal_of(list, *broadest, problem, target) : nullptr;
}

template <class K>
const K& first_taker(const KernelList<K>& list, const typename K::Problem& problem,
                     const typename K::Target& target) {
  for (const K* kernel : list.kernels) {
    if (!refusal_of(list, *kernel, problem, target)) return *kernel;
  }
  fail_without_kernel(list, problem, target);
}

// The first kernel that takes the problem, with an empty plan that is constructed from `start`.
// Throws if there is none, or if it is a fallback and `strict` is on.
template <class K, class... Start>
Selection<K> choose(const KernelList<K>& list, const typename K::Problem& problem,
                    const typename K::Target& target, const Start&... start) {
  Selection<K> selection{&first_taker(list, problem, target), typename K::Plan(start...)};
  if (selection.kernel->tier == Tier::kSimt)
    selection.fallback = fallback_of(list, problem, target);
  if (selection.fallback && target.policy.strict) {
    fail(Status::kNoKernel, "strict is on, and ", list.operation,
         " would fall back to the simt tier. The tensor-core kernel was refused: ",
         selection.fallback, ".");
  }
  return selection;
}

// The same, with its plan made.
template <class K, class... Start>
Selection<K> select(const KernelList<K>& list, const typename K::Problem& problem,
                    const typename K::Target& target, const Start&... start) {
  Selection<K> selection = choose(list, problem, target, start...);
  selection.kernel->plan(problem, target, selection.plan);
  return selection;
}

}  // namespace fk
