// The gathering kernels of mla, best first.
#include "ops/gather/kernels.h"

namespace fatattn {

constexpr const GatherKernel* kGatherKernels[] = {
    FK_KERNEL(GatherKernel, kGatherFp8Wgmma),   // Hopper, with many rows of bf16
    FK_KERNEL(GatherKernel, kGatherBf16Wgmma),  // likewise
    FK_KERNEL(GatherKernel, kGatherMma),        // any tensor cores
    FK_KERNEL(GatherKernel, kGatherSimt),       // every problem
};

constexpr KernelList<GatherKernel> kGatherList{
    .operation = "mla",
    .kernels = kGatherKernels,
    .broadest = FK_KERNEL(GatherKernel, kGatherMma),
    .is_meant_for_simt = [](const GatherProblem& problem,
                            const TunedTarget&) { return problem.pool().format == Type::kF32; },
};

const KernelList<GatherKernel>& kernels_for(const GatherProblem&) { return kGatherList; }

}  // namespace fatattn
