#pragma once

#include "dispatch/options.h"

namespace fatattn {

// `given` may be null. Fields that it leaves at zero come from the FATATTN_* variables.
Options resolve_options(const fatattn_options* given);

}  // namespace fatattn
