// The general decode kernel on mma.sync.
#include "ops/attention/decode/decode.cuh"
#include "ops/attention/decode/mma_engine.cuh"

namespace fatattn::kernels {

FK_GROUP(decode_mma) {
  return numbered_variants<std::extent_v<decltype(kDecodeMmaVariants)>>(
      [](auto index) { return decode<MmaEngine<kDecodeMmaVariants, index>>; });
}

}  // namespace fatattn::kernels
