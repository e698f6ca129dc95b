// The kernels of the cache operations, best first.
#include "ops/cache/kernels.h"

namespace fatattn {

constexpr const Kernel<ConvertProblem>* kConvertKernels[] = {
    FK_KERNEL(Kernel<ConvertProblem>, kConvertSimt),
};

constexpr const Kernel<MergeProblem>* kMergeKernels[] = {
    FK_KERNEL(Kernel<MergeProblem>, kMergeSimt),
};

constexpr const Kernel<PaddingProblem>* kPaddingKernels[] = {
    FK_KERNEL(Kernel<PaddingProblem>, kPaddingSimt),
};

template <class Problem>
static auto select_on_any_tier(const KernelList<Kernel<Problem>>& list, const Problem& problem,
                               Target target) {
  target.policy.tier = Tier::kAny;
  return select(list, problem, target);
}

Selection<Kernel<ConvertProblem>> select_cache(const ConvertProblem& problem,
                                               const Target& target) {
  return select_on_any_tier({"convert", kConvertKernels}, problem, target);
}

Selection<Kernel<MergeProblem>> select_cache(const MergeProblem& problem, const Target& target) {
  return select_on_any_tier({"merge", kMergeKernels}, problem, target);
}

Selection<Kernel<PaddingProblem>> select_cache(const PaddingProblem& problem,
                                               const Target& target) {
  return select_on_any_tier({"padding", kPaddingKernels}, problem, target);
}

}  // namespace fatattn
