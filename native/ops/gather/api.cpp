#include "ops/attention/api.h"
#include "api/index_checks.h"
#include "ops/attention/checks.h"
#include "ops/gather/args.h"
#include "ops/gather/kernels.h"

namespace fatattn {
namespace {

void query_gather(const fatattn_mla_args& args, fatattn_plan* plan) {
  PlanWriter writer(plan);
  const GatherProblem problem = read_gather(args, Purpose::kQuery);
  writer.answer<GatherDecision>({args.call, Purpose::kQuery}, kGatherCpu, problem);
}

void run_gather(const fatattn_mla_args& args) {
  const GatherProblem problem = read_gather(args, Purpose::kRun);
  const Call call(args.call, Purpose::kRun);
  call.check_tier();
  check_lengths(call, problem, args.page_table.shape[1]);
  check_scale(call, "cache_scale", problem.k_scale, 1);
  call.run<GatherDecision>(
      operation_of(problem), kGatherCpu, problem,
      [&](void* workspace, uint64_t bytes) { check_overlaps(args, bytes_at(workspace, bytes)); });
}

}  // namespace
}  // namespace fatattn

using namespace fatattn;

fatattn_status fatattn_mla_query(const fatattn_mla_args* given, fatattn_plan* plan) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    needs_gathering(args) ? query_gather(args, plan) : query_dense_mla(args, plan);
  });
}

fatattn_status fatattn_mla(const fatattn_mla_args* given) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    needs_gathering(args) ? run_gather(args) : run_dense_mla(args);
  });
}
