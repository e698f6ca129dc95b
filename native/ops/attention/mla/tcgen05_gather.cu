// The form that loads with cp.async, from smaller pages.
#include "ops/attention/mla/tcgen05.cuh"

namespace fatattn::kernels {

FK_GROUP(mla_tcgen05_gather) { return tcgen05_variants<true>(); }

}  // namespace fatattn::kernels
