// The lines of an explanation that every operation has.
#pragma once

#include "fatkernels/runtime/select.h"

namespace fk {

inline std::string device_line(const Target& target) {
  const Device& device = target.device;
  return concat("device:    ", device.name, " (sm_", device.sm, ", ", device.multiprocessors,
                " multiprocessors)", target.sm == device.sm ? "" : concat(", as sm_", target.sm),
                "\n");
}

template <class K>
std::string kernel_line(const Selection<K>& selection, const Target& target) {
  return concat("kernel:    ", selection.name(target.build), " (tier ",
                name_of(selection.kernel->tier), ", image ",
                target.image(selection.plan.main().group)->name(), ")\n");
}

inline std::string launch_line(const Launch& launch) {
  return concat(
      "  launch:  ", launch.grid.blocks(), " blocks of ", launch.threads, " threads",
      launch.cluster > 1 ? concat(" in clusters of ", launch.cluster) : "",
      launch.shared_bytes ? concat(", ", launch.shared_bytes, " bytes of shared memory") : "",
      "\n");
}

// Of the kernels that are better than the chosen one.
template <class K>
std::string refusal_lines(const KernelList<K>& list, const typename K::Problem& problem,
                          const typename K::Target& target) {
  std::string lines;
  for (const K* kernel : list.kernels) {
    const char* refusal = refusal_of(list, *kernel, problem, target);
    if (!refusal) break;
    lines += concat("  refused: ", target.build[kernel->group].name, ": ", refusal, "\n");
  }
  return lines;
}

inline const char* fallback_line(const char* fallback) {
  return fallback ? "fallback:  yes, this GPU's tensor cores are not used\n" : "";
}

}  // namespace fk
