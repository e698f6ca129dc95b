// The wgmma kernels that load K and V with TMA.
#include "ops/attention/prefill/wgmma.cuh"

namespace fatattn::kernels {

const void* prefill_wgmma_kernel(int variant) {
  return numbered_kernel<2 * std::extent_v<decltype(kPrefillWgmmaVariants)>>(
      variant, [](auto index) { return prefill_wgmma<WgmmaTraits<index / 2, index % 2, false>>; });
}

}  // namespace fatattn::kernels
