// The kernel groups of a build. kernel_groups.inc is generated from kernels/groups.cmake.
#pragma once

#include <array>

#include "fatkernels/runtime/images.h"

namespace fatattn {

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
  const void* (*kernel)(
      int variant);  // the address of a __global__ function, or of a Tcgen05Launcher
};

struct Build {
  std::array<KernelGroup, size_t(Group::kCount)> groups;

  const KernelGroup& operator[](Group group) const { return groups[size_t(group)]; }

  // Every GPU build has this group, for all of its targets.
  const Images& targets() const { return (*this)[Group::cache_simt].images; }
};

const Build& this_build();

}  // namespace fatattn
