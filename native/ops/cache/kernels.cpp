// The kernels of the cache operations, best first.
#include "ops/cache/kernels.h"

#include "tuning/tuned_target.h"

namespace fatattn {

constexpr const Kernel<ConvertProblem>* kConvertKernels[] = {
    FK_KERNEL(Kernel<ConvertProblem>, kConvertSimt),
};

constexpr const Kernel<MergeProblem>* kMergeKernels[] = {
    FK_KERNEL(Kernel<MergeProblem>, kMergeSimt),
};

constexpr const Kernel<PackingProblem>* kPackingKernels[] = {
    FK_KERNEL(Kernel<PackingProblem>, kPackingSimt),
};

constexpr const Kernel<PaddingProblem>* kPaddingKernels[] = {
    FK_KERNEL(Kernel<PaddingProblem>, kPaddingSimt),
};

constexpr const Kernel<RotaryProblem>* kRotaryKernels[] = {
    FK_KERNEL(Kernel<RotaryProblem>, kRotarySimt),
};

Selection<Kernel<ConvertProblem>> select_tierless(const ConvertProblem& problem,
                                                  const Target& target) {
  return select_on_any_tier({"convert", kConvertKernels}, problem, target);
}

Selection<Kernel<MergeProblem>> select_tierless(const MergeProblem& problem, const Target& target) {
  return select_on_any_tier({"merge", kMergeKernels}, problem, target);
}

Selection<Kernel<PackingProblem>> select_tierless(const PackingProblem& problem,
                                                  const Target& target) {
  return select_on_any_tier({"packing", kPackingKernels}, problem, target);
}

Selection<Kernel<PaddingProblem>> select_tierless(const PaddingProblem& problem,
                                                  const Target& target) {
  return select_on_any_tier({"padding", kPaddingKernels}, problem, target);
}

Selection<Kernel<RotaryProblem>> select_tierless(const RotaryProblem& problem,
                                                 const Target& target) {
  return select_on_any_tier({"rotary", kRotaryKernels}, problem, target);
}

}  // namespace fatattn
