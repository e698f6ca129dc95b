// The cache operations, running the same code as the CPU. Most give each thread a unit of work.
#include "fatkernels/ptx/grid.cuh"
#include "fatkernels/ptx/variants.h"
#include "ops/cache/elementwise/append.cuh"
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
  return numbered_variants<kAppendVariants + 2 * std::extent_v<decltype(kAppendFormats)>>(
      [](auto index) {
        constexpr int kAppend = index - kAppendVariants;
        if constexpr (index == kConvertVariant) return cache_simt<ConvertProblem>;
        if constexpr (index == kMergeVariant) return cache_simt<MergeProblem>;
        if constexpr (index == kPaddingVariant) return cache_simt<PaddingProblem>;
        if constexpr (index == kRotaryVariant) return rotary_simt;
        if constexpr (index == kPackingVariant) return cache_simt<PackingProblem>;
        if constexpr (kAppend >= 0) return append_vec8<kAppendFormats[kAppend / 2], kAppend % 2>;
      });
}

}  // namespace fatattn::kernels
