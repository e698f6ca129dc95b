// A decision in words.
#pragma once

#include "ops/attention/select.h"
#include "ops/kda/kernels.h"

namespace fatattn {

std::string kernel_name(const Decision& decision, const Build& build);

std::string describe(const Target& target);

std::string describe(const AttentionProblem& problem);
std::string describe(const KdaProblem& problem);

std::string explain(const Decision& decision, const Target& target);
std::string explain(const KdaDecision& decision, const Target& target);

}  // namespace fatattn
