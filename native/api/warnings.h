// Tells a C host of each cause of a fallback, once.
#pragma once

#include "fatattn/fatattn.h"

namespace fatattn {

void set_log_callback(fatattn_log_callback callback, void* user_data);

// Both are static text.
void warn_once(const char* operation, const char* cause);

}  // namespace fatattn
