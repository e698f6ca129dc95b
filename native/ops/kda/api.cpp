#include "api/overlap.h"
#include "ops/kda/args.h"
#include "ops/kda/decision.h"
#include "ops/kda/usage.h"

namespace fatattn {
namespace {

void query(const fatattn_kda_args& args, fatattn_plan* plan) {
  PlanWriter writer(plan);
  const KdaProblem problem = read_kda(args, Purpose::kQuery);
  writer.answer<KdaDecision>({args.call, Purpose::kQuery}, kKdaCpu, problem);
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
                {"accepted", args.accepted},
                {"cu_seqlens", args.cu_seqlens},
                {"initial_state, unless final_state is that very view",
                 is_in_place ? none : args.initial_state}});
}

void run(const fatattn_kda_args& args) {
  const KdaProblem problem = read_kda(args, Purpose::kRun);
  const Call call(args.call, Purpose::kRun);
  call.check_tier();
  check_sequences(call, problem, fk::max(problem.drafts, 1));
  call.run<KdaDecision>(Operation::kKda, kKdaCpu, problem, [&](void* workspace, uint64_t bytes) {
    check_overlaps(args, bytes_at(workspace, bytes));
  });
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
