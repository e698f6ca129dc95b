#include "common/parallel.h"
#include "ops/cache/kernels.h"

namespace fatattn {
namespace {

template <class Problem>
void run_units(const Problem& problem) {
  constexpr int64_t kUnitsPerTask = 1024, kOperationsPerUnit = 300;
  const int64_t units = problem.units();
  parallel_for(ceil_div(units, kUnitsPerTask), double(units) * kOperationsPerUnit,
               [&](int64_t task) {
                 const int64_t end = fk::min((task + 1) * kUnitsPerTask, units);
                 for (int64_t unit = task * kUnitsPerTask; unit < end; ++unit) problem.run(unit);
               });
}

}  // namespace

const CpuKernel<ConvertProblem> kConvertCpu{
    .name = "cache_cpu_convert",
    .features = kHasSlots | kHasDivisors,
    .run = run_units<ConvertProblem>,
};

const CpuKernel<MergeProblem> kMergeCpu{
    .name = "cache_cpu_merge",
    .features = kHasResultLse,
    .run = run_units<MergeProblem>,
};

const CpuKernel<PaddingProblem> kPaddingCpu{
    .name = "cache_cpu_padding",
    .features = kHasResultLse,
    .run = run_units<PaddingProblem>,
};

}  // namespace fatattn
