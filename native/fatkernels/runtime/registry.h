// The kernel groups of a build. fat_add_kernel_groups generates kernel_groups.inc.
#pragma once

#include <array>

#include "fatkernels/ptx/variants.h"
#include "fatkernels/runtime/images.h"

namespace fk {

// Kernels name their groups by number, so that selection can be tested against any build.
enum class Group {
#define FAT_ABSENT_GROUP(name) name,
#define FAT_BUILT_GROUP(name, verified, images) name,
#include "kernel_groups.inc"
#undef FAT_ABSENT_GROUP
#undef FAT_BUILT_GROUP
  kCount
};

struct KernelGroup {
  const char* name;
  bool is_verified;
  Images images;  // empty if the group was not built
  Variants variants{};
};

struct Build {
  std::array<KernelGroup, size_t(Group::kCount)> groups;
  Images targets;  // the GPUs that it was asked to serve

  const KernelGroup& operator[](Group group) const { return groups[size_t(group)]; }
};

const Build& this_build();

}  // namespace fk
