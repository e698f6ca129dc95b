#include "fatkernels/runtime/registry.h"

namespace fatattn {

namespace kernels {
#define FAT_ABSENT_GROUP(name)
#define FAT_BUILT_GROUP(name, verified, images) const void* name##_kernel(int variant);
#include "kernel_groups.inc"
#undef FAT_ABSENT_GROUP
#undef FAT_BUILT_GROUP
}  // namespace kernels

const Build& this_build() {
#define FAT_ABSENT_GROUP(name) KernelGroup{#name, true, {}, nullptr},
#define FAT_BUILT_GROUP(name, verified, images) \
  KernelGroup{#name, verified, parse_images(images), kernels::name##_kernel},
  // Never destroyed: another thread may still be in a call while the process exits.
  static const Build* const build = new Build{{
#include "kernel_groups.inc"
  }};
  return *build;
}

}  // namespace fatattn
