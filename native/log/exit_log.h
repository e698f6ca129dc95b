// The log that FATATTN_CALL_LOG asks for.
#pragma once

#include "log/tally.h"

namespace fatattn {

// It is printed, or saved as `file`, when the process exits. The first call decides which.
Tally& exit_log(const std::string& file, bool is_on_gpu);

}  // namespace fatattn
