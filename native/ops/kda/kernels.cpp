// The kernels of kda, best first.
#include "ops/kda/kernels.h"

namespace fatattn {

constexpr const KdaKernel* kKdaKernels[] = {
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

}  // namespace fatattn
