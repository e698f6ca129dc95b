// A call's options, after the environment has supplied the defaults.
#pragma once

#include <string>

#include "common/namespace.h"
#include "fatkernels/runtime/target.h"

namespace fatattn {

constexpr int kMaxSplits = 1024;

struct Options : Policy {
  int splits = 0;  // zero: chosen here
  bool batch_invariant = false;
  bool validate = false;

  // Only the environment sets these.
  std::string tuning_file;
  bool logs_calls = false;
  std::string call_log_file;  // empty: the log is printed
};

}  // namespace fatattn
