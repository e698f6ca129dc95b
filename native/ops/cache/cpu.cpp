#include "cpu/cpu.h"
#include "common/parallel.h"

namespace fatattn::cpu {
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

void run(const ConvertProblem& problem) { run_units(problem); }
void run(const MergeProblem& problem) { run_units(problem); }
void run(const PaddingProblem& problem) { run_units(problem); }

}  // namespace fatattn::cpu
