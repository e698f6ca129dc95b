// What to tell a user whose driver cannot run this build. Versions are CUDA's, such as 13000.
#pragma once

#include "fatkernels/runtime/error.h"

namespace fk {

inline std::string cuda_version_name(int version) {
  return concat(version / 1000, ".", version % 1000 / 10);
}

inline void check_driver_version(int driver, int runtime) {
  if (driver / 1000 >= runtime / 1000) return;
  const char* release = runtime / 1000 == 13   ? " (R580 or later)"
                        : runtime / 1000 == 12 ? " (R525 or later)"
                                               : "";
  if (driver == 0) {
    fail(Status::kDriver, "no NVIDIA driver was found: libcuda.so.1 cannot be loaded. ",
         "Install a driver for CUDA ", runtime / 1000, release, ", or pass arrays on the CPU.");
  }
  fail(Status::kDriver, "the NVIDIA driver supports CUDA ", cuda_version_name(driver),
       ", but this build of " FK_LIBRARY " needs CUDA ", runtime / 1000, ". Update the driver",
       release, ", or rebuild " FK_LIBRARY " with an older nvcc.");
}

}  // namespace fk
