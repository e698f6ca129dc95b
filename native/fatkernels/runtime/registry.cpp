#include "fatkernels/runtime/registry.h"

#define FAT_ABSENT_GROUP(name)
#define FAT_BUILT_GROUP(name, verified, images) FK_GROUP(name);
#include "kernel_groups.inc"
#undef FAT_ABSENT_GROUP
#undef FAT_BUILT_GROUP

namespace fk {

const Build& this_build() {
#define FAT_ABSENT_GROUP(name) KernelGroup{#name, true, {}},
#define FAT_BUILT_GROUP(name, verified, images) \
  KernelGroup{#name, verified, parse_images(images), fk_##name##_variants()},
  // Never destroyed: another thread may still be in a call while the process exits.
  static const Build* const build = new Build{{
#include "kernel_groups.inc"
                                              },
                                              parse_images(FK_TARGETS)};
  return *build;
}

}  // namespace fk
