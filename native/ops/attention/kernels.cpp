// The kernels of attention and of mla, best first.
#include "ops/attention/kernels.h"

#include "ops/attention/common/constraints.h"
#include "ops/attention/common/turing.h"

namespace fatattn {

constexpr const AttentionKernel* kAttentionKernels[] = {
    FK_KERNEL(AttentionKernel, kDecodeWgmma),      // several tokens for few requests, on Hopper
    FK_KERNEL(AttentionKernel, kDecodeMmaHopper),  // a few query tokens, on Hopper
    FK_KERNEL(AttentionKernel, kDecodeMma),        // a few query tokens
    FK_KERNEL(AttentionKernel, kPrefillWgmma),     // Hopper
    FK_KERNEL(AttentionKernel, kPrefillMma),       // any tensor cores
    FK_KERNEL(AttentionKernel, kDecodeSimt),       // a few query tokens
    FK_KERNEL(AttentionKernel, kPrefillSimt),      // every problem
};

constexpr const AttentionKernel* kMlaKernels[] = {
    FK_KERNEL(AttentionKernel, kMlaTcgen05),    // Blackwell, 128 heads
    FK_KERNEL(AttentionKernel, kMlaMmaHopper),  // few rows of few requests, on Hopper
    FK_KERNEL(AttentionKernel, kMlaWgmma),      // Hopper, over 16 rows
    FK_KERNEL(AttentionKernel, kMlaMma),        // any tensor cores
    FK_KERNEL(AttentionKernel, kPrefillMma),    // other sizes and types
    FK_KERNEL(AttentionKernel, kPrefillSimt),   // every problem
};

constexpr const AttentionKernel* kLatentLayoutKernels[] = {
    FK_KERNEL(AttentionKernel, kMlaWgmma),     FK_KERNEL(AttentionKernel, kMlaMma),
    FK_KERNEL(AttentionKernel, kPrefillWgmma), FK_KERNEL(AttentionKernel, kPrefillMma),
    FK_KERNEL(AttentionKernel, kPrefillSimt),
};

static bool is_meant_for_simt(const Pass& pass, const TunedTarget& target) {
  return has_f32_cache(pass.problem) || lacks_tensor_cores(target.device);
}

static const char* veto(const AttentionKernel& kernel, const Pass& pass,
                        const TunedTarget& target) {
  if (kernel.tier == Tier::kMma && target.allows(Tier::kSimt) && lacks_tensor_cores(target.device))
    return "this model of Turing has no tensor cores";
  if (kernel.tier != Tier::kWgmma || pass.overrides.tier != Tier::kMma) return nullptr;
  const auto& list = kernels_for(pass.problem);
  return refusal_of(list, *list.broadest, pass, target) ? nullptr
                                                        : "the tuning file prefers the mma tier";
}

constexpr KernelList<AttentionKernel> kAttentionList{
    .operation = "attention",
    .kernels = kAttentionKernels,
    .broadest = FK_KERNEL(AttentionKernel, kPrefillMma),
    .is_meant_for_simt = is_meant_for_simt,
    .veto = veto,
};

constexpr KernelList<AttentionKernel> kMlaList{
    .operation = "mla",
    .kernels = kMlaKernels,
    .broadest = FK_KERNEL(AttentionKernel, kMlaMma),
    .is_meant_for_simt = is_meant_for_simt,
    .veto = veto,
};

constexpr KernelList<AttentionKernel> kLatentLayoutList{
    .operation = "attention",
    .kernels = kLatentLayoutKernels,
    .broadest = FK_KERNEL(AttentionKernel, kPrefillMma),
    .is_meant_for_simt = is_meant_for_simt,
    .veto = veto,
};

const KernelList<AttentionKernel>& kernels_for(const AttentionProblem& problem) {
  if (problem.is_latent) return kMlaList;
  return problem.has_latent_layout() ? kLatentLayoutList : kAttentionList;
}

}  // namespace fatattn
