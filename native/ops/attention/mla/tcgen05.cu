// The form that loads with TMA, from an unpaged cache or pages of 128.
#include "ops/attention/mla/tcgen05.cuh"

namespace fatattn::kernels {

const void* mla_tcgen05_kernel(int variant) { return tcgen05_launcher<false>(variant); }

}  // namespace fatattn::kernels
