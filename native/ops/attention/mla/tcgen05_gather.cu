// The form that loads with cp.async, from smaller pages.
#include "ops/attention/mla/tcgen05.cuh"

namespace fatattn::kernels {

const void* mla_tcgen05_gather_kernel(int variant) { return tcgen05_launcher<true>(variant); }

}  // namespace fatattn::kernels
