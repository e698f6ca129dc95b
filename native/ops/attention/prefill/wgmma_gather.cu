// The wgmma kernels that gather K and V row by row: for small pages, odd strides and conversions.
#include "ops/attention/prefill/wgmma.cuh"

namespace fatattn::kernels {

const void* prefill_wgmma_gather_kernel(int variant) {
  return numbered_kernel<2 * std::extent_v<decltype(kPrefillWgmmaVariants)> - 2>(
      variant - 2,
      [](auto index) { return prefill_wgmma<WgmmaTraits<1 + index / 2, index % 2, true>>; });
}

}  // namespace fatattn::kernels
