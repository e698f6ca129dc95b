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

void rotate_row(RotaryRow row) {
  row.look_up();
  char* target = row.target();
  if (!target) return;
  const int channels = row.part().channels();
  float values[kMaxRotatedDim], squares = 0;
  for (int channel = 0; channel < channels; ++channel) {
    const RotaryRow::Pending pending = row.fetch(channel);
    squares += row.square(pending);
    values[channel] = row.turned(pending, channel);
  }
  const float factor = row.normalizer(squares);
  for (int channel = 0; channel < channels; ++channel)
    values[channel] = row.stored(values[channel] * factor);
  with_format(row.part().to.layout.format, [&](auto tag) {
    for (int unit = 0; unit < row.units(); ++unit)
      row.write<decltype(tag)::value>(target, unit, values);
  });
}

void run_rotary(const RotaryProblem& problem) {
  constexpr double kOperationsPerRow = 6000;
  parallel_for(problem.rows(), double(problem.rows()) * kOperationsPerRow,
               [&](int64_t index) { rotate_row({problem, index}); });
}

}  // namespace

const CpuKernel<RotaryProblem> kRotaryCpu{.name = "cache_cpu_rotary", .run = run_rotary};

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

const CpuKernel<PackingProblem> kPackingCpu{.name = "cache_cpu_packing",
                                            .run = run_units<PackingProblem>};

const CpuKernel<PaddingProblem> kPaddingCpu{
    .name = "cache_cpu_padding",
    .features = kHasResultLse,
    .run = run_units<PaddingProblem>,
};

}  // namespace fatattn
