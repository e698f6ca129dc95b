// What tuning files, call logs and explanations say of a problem.
#pragma once

#include <string>

#include "log/usage.h"
#include "ops/kda/conv.h"
#include "ops/kda/norm.h"
#include "ops/kda/problem.h"

namespace fatattn {

CallShape shape_of(const KdaProblem& problem);
Usage usage_of(Operation, const ConvProblem& problem);
Usage usage_of(Operation, const NormProblem& problem);
Usage usage_of(Operation, const KdaProblem& problem);
std::string describe(const KdaProblem& problem);

}  // namespace fatattn
