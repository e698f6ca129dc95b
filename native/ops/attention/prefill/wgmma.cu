// The wgmma kernels that load K and V with TMA.
#include "ops/attention/prefill/wgmma.cuh"

namespace fatattn::kernels {

FK_GROUP(prefill_wgmma) {
  return numbered_variants<2 * std::extent_v<decltype(kPrefillWgmmaVariants)>>(
      [](auto index) { return prefill_wgmma<WgmmaTraits<index / 2, index % 2, false>>; });
}

}  // namespace fatattn::kernels
