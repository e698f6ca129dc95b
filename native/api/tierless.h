// The query and the run of an operation that has one tier and no workspace. It defines
// select_tierless for its problem.
#pragma once

#include "api/call.h"
#include "fatkernels/runtime/explain.h"

namespace fatattn {

template <class Problem>
void report_tierless(const Call& call, const CpuKernel<Problem>& on_cpu, const Problem& problem,
                     fatattn_plan* plan) {
  PlanWriter writer(plan);
  Tier tier = Tier::kCpu;
  std::string name = on_cpu.name;
  if (call.is_on_cpu()) {
    expect_features(on_cpu, problem);
  } else {
    const auto selection = select_tierless(problem, call.target());
    tier = selection.kernel->tier;
    name = selection.name(this_build());
  }
  if (writer.wants_explanation()) {
    writer.explain(concat(call.is_on_cpu() ? "" : device_line(call.target()), "kernel:    ", name,
                          " (tier ", name_of(tier), ")\n"));
  }
  writer.write(tier, name);
}

template <class Problem>
void run_tierless(const Call& call, Operation operation, const CpuKernel<Problem>& on_cpu,
                  const Problem& problem) {
  if (call.is_on_cpu()) return call.run_on_cpu(operation, on_cpu, problem);
  const auto selection = select_tierless(problem, call.target());
  call.run_on_gpu(operation, problem, selection,
                  [&](gpu::Stream& stream) { selection.launch(problem, nullptr, stream); });
}

}  // namespace fatattn
