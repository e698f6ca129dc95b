#pragma once

#include "fatkernels/runtime/select.h"
#include "ops/cache/features.h"

namespace fatattn {

// These ignore a forced tier.
Selection<Kernel<ConvertProblem>> select_cache(const ConvertProblem& problem, const Target& target);
Selection<Kernel<MergeProblem>> select_cache(const MergeProblem& problem, const Target& target);
Selection<Kernel<PaddingProblem>> select_cache(const PaddingProblem& problem, const Target& target);

extern const CpuKernel<ConvertProblem> kConvertCpu;
extern const CpuKernel<MergeProblem> kMergeCpu;
extern const CpuKernel<PaddingProblem> kPaddingCpu;

}  // namespace fatattn
