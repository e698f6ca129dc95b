// What call logs and explanations say of a problem.
#pragma once

#include <string>

#include "log/usage.h"
#include "ops/gather/problem.h"

namespace fatattn {

inline Operation operation_of(const GatherProblem& problem) {
  return problem.has_lists ? Operation::kSparseMla : Operation::kMla;
}

CallShape shape_of(const GatherProblem& problem);
Usage usage_of(Operation, const GatherProblem& problem);
std::string describe(const GatherProblem& problem);

}  // namespace fatattn
