#include "ops/attention/api.h"

#include "api/index_checks.h"
#include "ops/attention/args.h"
#include "ops/attention/checks.h"
#include "ops/attention/common/workspace.h"
#include "ops/attention/decision.h"
#include "ops/attention/usage.h"

namespace fatattn {
namespace {

AttentionProblem read(const fatattn_attention_args& args, Purpose purpose) {
  return read_attention(args, purpose);
}
AttentionProblem read(const fatattn_mla_args& args, Purpose purpose) {
  return read_mla(args, purpose);
}

// The rest of a workspace depends on neither the batch nor the keys, and a caller may count on
// that.
void check_slab(AttentionProblem& problem, const TunedTarget& target, uint64_t given_bytes) {
  const bool has_slab = slab_bytes(problem, target) > 0;
  if ((!has_slab && !staging_bytes(problem)) || given_bytes >= workspace_bytes(problem, target))
    return;
  problem.lacks_room = true;
  if (given_bytes >= workspace_bytes(problem, target))
    log_once(has_slab
                 ? "attention reads a prompt's cache in place, which is slower: the workspace "
                   "is smaller than the query's size."
                 : "MLA gets a general kernel, which is slower: the workspace is smaller than the "
                   "query's size.");
}

const CpuKernel<AttentionProblem>& cpu_kernel(const AttentionProblem& problem) {
  return problem.is_latent ? kMlaCpu : kAttentionCpu;
}

template <class Args>
void query(const Args& args, fatattn_plan* plan) {
  PlanWriter writer(plan);
  const AttentionProblem problem = read(args, Purpose::kQuery);
  writer.answer<AttentionDecision>({args.call, Purpose::kQuery}, cpu_kernel(problem), problem);
}

template <class Args>
void run(const Args& args) {
  AttentionProblem problem = read(args, Purpose::kRun);
  const Call call(args.call, Purpose::kRun);
  call.check_tier();
  if (!call.is_on_cpu()) check_slab(problem, call.target(), args.call.workspace_bytes);
  check_lengths(call, problem, args.page_table.shape[1]);
  check_scale(call, "k_scale", problem.k_scale, problem.kv_heads);
  check_scale(call, "v_scale", problem.v_scale, problem.kv_heads);
  call.run<AttentionDecision>(
      operation_of(problem), cpu_kernel(problem), problem,
      [&](void* workspace, uint64_t bytes) { check_overlaps(args, bytes_at(workspace, bytes)); });
}

}  // namespace

void query_dense_mla(const fatattn_mla_args& args, fatattn_plan* plan) { query(args, plan); }
void run_dense_mla(const fatattn_mla_args& args) { run(args); }

}  // namespace fatattn

using namespace fatattn;

fatattn_status fatattn_attention_query(const fatattn_attention_args* args, fatattn_plan* plan) {
  return guarded([&] { query(read_sized(args, "args"), plan); });
}

fatattn_status fatattn_attention(const fatattn_attention_args* args) {
  return guarded([&] { run(read_sized(args, "args")); });
}
