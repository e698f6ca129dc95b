#pragma once

#include "fatkernels/runtime/select.h"
#include "ops/cache/features.h"
#include "ops/cache/packing.h"
#include "ops/cache/rotary.h"

namespace fatattn {

Selection<Kernel<ConvertProblem>> select_tierless(const ConvertProblem& problem,
                                                  const Target& target);
Selection<Kernel<MergeProblem>> select_tierless(const MergeProblem& problem, const Target& target);
Selection<Kernel<PackingProblem>> select_tierless(const PackingProblem& problem,
                                                  const Target& target);
Selection<Kernel<PaddingProblem>> select_tierless(const PaddingProblem& problem,
                                                  const Target& target);
Selection<Kernel<RotaryProblem>> select_tierless(const RotaryProblem& problem,
                                                 const Target& target);

extern const CpuKernel<ConvertProblem> kConvertCpu;
extern const CpuKernel<MergeProblem> kMergeCpu;
extern const CpuKernel<PackingProblem> kPackingCpu;
extern const CpuKernel<PaddingProblem> kPaddingCpu;
extern const CpuKernel<RotaryProblem> kRotaryCpu;

// Whether the quicker kernel takes it.
bool suits_vec8s(const RotaryProblem& problem);

}  // namespace fatattn
