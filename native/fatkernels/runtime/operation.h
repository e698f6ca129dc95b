// Runs or explains an operation that is one choice from a list of kernels. A project's host code
// needs only this header.
#pragma once

#include "fatkernels/runtime/entry.h"
#include "fatkernels/runtime/explain.h"
#include "fatkernels/runtime/setting.h"

namespace fk {

// Queues the work on a stream of a GPU. `warn` is told of a fallback first, and may throw.
template <class K>
void run(const KernelList<K>& list, const typename K::Problem& problem, int device, void* stream,
         const Policy& policy = policy_from_environment(),
         void (*warn)(const char* operation, const char* cause) = warn_once) {
  const Target target(this_build(), gpu::device(device), policy);
  const Selection<K> selection = select(list, problem, target);
  if (selection.fallback) warn(list.operation, selection.fallback);
  gpu::Stream queue(device, stream, target.sm >= 90);
  selection.launch(problem, nullptr, queue);
}

// The card is gpu::device(ordinal), or typical_device(sm), which needs no driver.
template <class K>
std::string explain(const KernelList<K>& list, const typename K::Problem& problem,
                    const Device& card, const Policy& policy = policy_from_environment()) {
  const Target target(this_build(), card, policy);
  const Selection<K> selection = select(list, problem, target);
  std::string text = concat("operation: ", list.operation, "\n", device_line(target),
                            kernel_line(selection, target));
  for (const Launch& launch : selection.plan.launches()) text += launch_line(launch);
  return concat(text, refusal_lines(list, problem, target), fallback_line(selection.fallback));
}

}  // namespace fk
