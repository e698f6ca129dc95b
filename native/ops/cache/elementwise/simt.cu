// The cache operations, running the same code as the CPU. Most give each thread a unit of work.
#include "fatkernels/ptx/grid.cuh"
#include "fatkernels/ptx/variants.h"
#include "ops/cache/elementwise/rotary.cuh"

namespace fatattn::kernels {

template <class Problem>
__global__ void __launch_bounds__(kCacheThreads)
    cache_simt(const FK_GRID_CONSTANT Problem problem) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const int64_t step = int64_t(gridDim.x) * kCacheThreads, units = problem.units();
  for (int64_t unit = int64_t(blockIdx.x) * kCacheThreads + threadIdx.x; unit < units;
       unit += step) {
    problem.run(unit);
  }
}

FK_GROUP(cache_simt) {
  return listed_variants<cache_simt<ConvertProblem>, cache_simt<MergeProblem>,
                         cache_simt<PaddingProblem>, rotary_simt, rotary_vec8,
                         cache_simt<PackingProblem>>();
}

}  // namespace fatattn::kernels
