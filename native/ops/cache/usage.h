// What call logs say of a problem.
#pragma once

#include "log/usage.h"
#include "ops/cache/merge.h"
#include "ops/cache/packing.h"
#include "ops/cache/problem.h"
#include "ops/cache/rotary.h"

namespace fatattn {

Usage usage_of(Operation operation, const ConvertProblem& problem);
Usage usage_of(Operation operation, const RotaryProblem& problem);
Usage usage_of(Operation, const MergeProblem& problem);
Usage usage_of(Operation, const PackingProblem& problem);

}  // namespace fatattn
