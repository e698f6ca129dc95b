// What tuning files, call logs and explanations say of a problem.
#pragma once

#include <string>

#include "log/usage.h"
#include "ops/attention/problem.h"

namespace fatattn {

inline Operation operation_of(const AttentionProblem& problem) {
  return problem.is_latent ? Operation::kMla : Operation::kAttention;
}

CallShape shape_of(const AttentionProblem& problem);
Usage usage_of(Operation, const AttentionProblem& problem);
std::string describe(const AttentionProblem& problem);

}  // namespace fatattn
