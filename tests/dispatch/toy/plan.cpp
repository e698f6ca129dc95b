#include "ops/attention/common/kernel.h"

namespace fatattn {
namespace {

const char* refusal(const Pass& pass, const TunedTarget&) {
  const AttentionProblem& problem = pass.problem;
  if (problem.k.layout.format != Type::kF32 || problem.v.layout.format != Type::kF32)
    return "it needs an fp32 cache";
  const int64_t most = fk::max<int64_t>(fk::max(problem.batch, problem.max_queries), problem.heads);
  return most < 65536 ? nullptr : "the call is too large for its grid";
}

void plan(const Pass& pass, const TunedTarget&, PassPlan& plan) {
  const AttentionProblem& problem = pass.problem;
  plan.add_main({.group = Group::toy_simt,
                 .grid = {problem.max_queries, problem.heads, int(problem.batch)},
                 .threads = problem.value_dim()});
}

void launch(const Pass& pass, const PassPlan& plan, void*, gpu::Stream& stream) {
  stream.launch(plan.main(), &pass.problem);
}

}  // namespace

extern const AttentionKernel kToy{
    .group = Group::toy_simt,
    .tier = Tier::kSimt,
    .features = kHasKeyLengths,
    .refusal = refusal,
    .plan = plan,
    .launch = launch,
    .variant_name = [](int) { return std::string("plain"); },
};

}  // namespace fatattn
