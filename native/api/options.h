#pragma once

#include "fatattn/fatattn.h"
#include "tuning/options.h"

namespace fatattn {

// `given` may be null. Fields that it leaves at zero come from the FATATTN_* variables.
Options resolve_options(const fatattn_options* given);

// The path in FATATTN_TUNING; empty if there is none.
std::string tuning_file_setting();

}  // namespace fatattn
