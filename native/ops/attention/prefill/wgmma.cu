// The wgmma kernels that load K and V with TMA.
#include "ops/attention/prefill/wgmma.cuh"

namespace fatattn::kernels {

FK_GROUP(prefill_wgmma) {
  return numbered_variants<kPrefillWgmmaKernels + kTwinnedKernels>([](auto index) {
    constexpr int kKernel = index % kPrefillWgmmaKernels;
    return prefill_wgmma<WgmmaTraits<kKernel / 2, kKernel % 2, false, index == kKernel>>;
  });
}

}  // namespace fatattn::kernels
