// The wgmma kernels that gather K and V row by row: for small pages, odd strides and conversions.
#include "ops/attention/prefill/wgmma.cuh"

namespace fatattn::kernels {

FK_GROUP(prefill_wgmma_gather) {
  return numbered_variants<2 * (kLastGatheringVariant + 1), 2 * kFirstGatheringVariant>(
      [](auto index) { return prefill_wgmma<WgmmaTraits<index / 2, index % 2, true>>; });
}

}  // namespace fatattn::kernels
