// Format conversion, merge and padding: a thread per unit of work, running the same code as the
// CPU.
#include "fatkernels/ptx/grid.cuh"
#include "ops/attention/decode/params.h"
#include "ops/cache/merge.h"
#include "ops/cache/padding.h"
#include "ops/cache/problem.h"

namespace fatattn::kernels {

template <class Problem>
__global__ void __launch_bounds__(kCacheThreads)
    cache_simt(const FK_GRID_CONSTANT Problem problem) {
  device::wait_for_previous_kernel();
  device::let_next_kernel_start();
  const int64_t step = int64_t(gridDim.x) * kCacheThreads, units = problem.units();
  for (int64_t unit = int64_t(blockIdx.x) * kCacheThreads + threadIdx.x; unit < units;
       unit += step) {
    problem.run(unit);
  }
}

const void* cache_simt_kernel(int variant) {
  if (variant == kPaddingVariant) return reinterpret_cast<const void*>(cache_simt<PaddingProblem>);
  return variant == kConvertVariant ? reinterpret_cast<const void*>(cache_simt<ConvertProblem>)
                                    : reinterpret_cast<const void*>(cache_simt<MergeProblem>);
}

}  // namespace fatattn::kernels
