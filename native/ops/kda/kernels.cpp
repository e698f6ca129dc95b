// The kernels of kda and its neighbours, best first.
#include "ops/kda/kernels.h"

namespace fatattn {

constexpr const KdaKernel* kKdaKernels[] = {
    FK_KERNEL(KdaKernel, kKdaWgmma),
    FK_KERNEL(KdaKernel, kKdaMma),
    FK_KERNEL(KdaKernel, kKdaSimt),
};

static bool is_meant_for_simt(const KdaProblem& problem, const TunedTarget& target) {
  return is_step(problem, target) || problem.q.layout.format == Type::kF32;
}

constexpr KernelList<KdaKernel> kKdaList{
    .operation = "kda",
    .kernels = kKdaKernels,
    .broadest = FK_KERNEL(KdaKernel, kKdaMma),
    .is_meant_for_simt = is_meant_for_simt,
};

constexpr const Kernel<ConvProblem>* kConvKernels[] = {
    FK_KERNEL(Kernel<ConvProblem>, kConvSimt),
};

constexpr const Kernel<NormProblem>* kNormKernels[] = {
    FK_KERNEL(Kernel<NormProblem>, kNormSimt),
};

Selection<Kernel<ConvProblem>> select_tierless(const ConvProblem& problem, const Target& target) {
  return select_on_any_tier({"short_conv", kConvKernels}, problem, target);
}

Selection<Kernel<NormProblem>> select_tierless(const NormProblem& problem, const Target& target) {
  return select_on_any_tier({"gated_norm", kNormKernels}, problem, target);
}

}  // namespace fatattn
