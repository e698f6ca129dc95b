// The form that loads with TMA, from an unpaged cache or pages of 128.
#include "ops/attention/mla/tcgen05.cuh"

namespace fatattn::kernels {

FK_GROUP(mla_tcgen05) { return tcgen05_variants<false>(); }

}  // namespace fatattn::kernels
