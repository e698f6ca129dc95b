// The library takes the build system's names as its own.
#pragma once

#include "fatkernels/ptx/portable.h"

namespace fatattn {

using namespace fk;

}  // namespace fatattn
