#include "api/index_checks.h"
#include "api/overlap.h"
#include "dispatch/run.h"
#include "ops/kda/args.h"

namespace fatattn {
namespace {

void query(const fatattn_kda_args& args, fatattn_plan* plan) {
  PlanWriter writer(plan);
  const KdaProblem problem = read_kda(args, Purpose::kQuery);
  const Call call(args.call, Purpose::kQuery);
  call.check_tier();
  if (call.is_on_cpu())
    return writer.write_for_cpu(call.plain_kernel_name(Operation::kKda), problem);

  const KdaDecision decision = select_kda(problem, call.target());
  if (writer.wants_explanation()) {
    writer.explain(describe(problem) + explain(decision, call.target()));
  }
  writer.write(decision.tier, writer.wants_kernel() ? kernel_name(decision) : "",
               decision.workspace_bytes, decision.fallback);
}

void check_overlaps(const fatattn_kda_args& args, const fatattn_tensor& workspace) {
  const fatattn_tensor none{};
  const bool is_in_place = is_same_view(args.initial_state, args.final_state);
  expect_apart({{"out", args.out}, {"final_state", args.final_state}, {"workspace", workspace}},
               {{"q", args.q},
                {"k", args.k},
                {"v", args.v},
                {"g", args.g},
                {"beta", args.beta},
                {"a_log", args.a_log},
                {"dt_bias", args.dt_bias},
                {"state_indices", args.state_indices},
                {"cu_seqlens", args.cu_seqlens},
                {"initial_state, unless final_state is that very view",
                 is_in_place ? none : args.initial_state}});
}

void run(const fatattn_kda_args& args) {
  const KdaProblem problem = read_kda(args, Purpose::kRun);
  const Call call(args.call, Purpose::kRun);
  call.check_tier();
  check_sequences(call, problem);
  if (call.is_on_cpu()) {
    check_overlaps(args, {});
    return call.run_on_cpu(Operation::kKda, problem);
  }

  const KdaDecision decision = select_kda(problem, call.target());
  void* workspace = call.workspace(decision.workspace_bytes);
  check_overlaps(args, bytes_at(workspace, decision.workspace_bytes));
  call.run_on_gpu(
      Operation::kKda, problem, decision.fallback, [&] { return kernel_name(decision); },
      [&](gpu::Stream& stream) { run_kda(problem, decision, workspace, stream); });
}

}  // namespace
}  // namespace fatattn

using namespace fatattn;

fatattn_status fatattn_kda_query(const fatattn_kda_args* args, fatattn_plan* plan) {
  return guarded([&] { query(read_sized(args, "args"), plan); });
}

fatattn_status fatattn_kda(const fatattn_kda_args* args) {
  return guarded([&] { run(read_sized(args, "args")); });
}
