#include "api/call.h"
#include "api/index_checks.h"
#include "api/mla_args.h"
#include "api/overlap.h"
#include "dispatch/run.h"
#include "ops/attention/args.h"

namespace fatattn {
namespace {

AttentionProblem read(const fatattn_attention_args& args, Purpose purpose) {
  return read_attention(args, purpose);
}
AttentionProblem read(const fatattn_mla_args& args, Purpose purpose) {
  return read_mla(args, purpose);
}

void check_overlaps(const fatattn_attention_args& args, const fatattn_tensor& workspace) {
  expect_apart({{"out", args.out}, {"lse", args.lse}, {"workspace", workspace}},
               {{"q", args.q},
                {"k", args.k},
                {"v", args.v},
                {"mask", args.mask},
                {"cu_seqlens_q", args.cu_seqlens_q},
                {"cu_seqlens_k", args.cu_seqlens_k},
                {"kv_lens", args.kv_lens},
                {"page_table", args.page_table},
                {"sinks", args.sinks},
                {"alibi_slopes", args.alibi_slopes},
                {"k_scale", args.k_scales},
                {"v_scale", args.v_scales}});
}
void check_overlaps(const fatattn_mla_args& args, const fatattn_tensor& workspace) {
  expect_apart({{"out", args.out}, {"lse", args.lse}, {"workspace", workspace}},
               {{"q", args.q},
                {"cache", args.cache},
                {"q_rope", args.q_rope},
                {"k_rope", args.k_rope},
                {"cu_seqlens_q", args.cu_seqlens_q},
                {"kv_lens", args.kv_lens},
                {"page_table", args.page_table}});
}

template <class Args>
void query(const Args& args, fatattn_plan* plan) {
  PlanWriter writer(plan);
  const AttentionProblem problem = read(args, Purpose::kQuery);
  const Call call(args.call, Purpose::kQuery);
  call.check_tier();
  if (call.is_on_cpu())
    return writer.write_for_cpu(call.plain_kernel_name(operation_of(problem)), problem);

  const Decision decision = select_attention(problem, call.target());
  Tier tier = decision.pass_count ? Tier::kTcgen05 : Tier::kSimt;
  for (int i = 0; i < decision.pass_count; ++i) {
    tier = fk::min(tier, decision.passes[i].candidate->tier);
  }
  if (writer.wants_explanation())
    writer.explain(describe(problem) + explain(decision, call.target()));
  writer.write(tier, writer.wants_kernel() ? kernel_name(decision, this_build()) : "",
               decision.workspace_bytes, decision.fallback);
}

template <class Args>
void run(const Args& args) {
  const AttentionProblem problem = read(args, Purpose::kRun);
  const Call call(args.call, Purpose::kRun);
  call.check_tier();
  check_lengths(call, problem, args.page_table.shape[1]);
  check_scales(call, problem.k_scale, problem.v_scale, problem.kv_heads);
  if (call.is_on_cpu()) {
    check_overlaps(args, {});
    return call.run_on_cpu(operation_of(problem), problem);
  }

  const Decision decision = select_attention(problem, call.target());
  void* workspace = call.workspace(decision.workspace_bytes);
  check_overlaps(args, bytes_at(workspace, decision.workspace_bytes));
  call.run_on_gpu(
      operation_of(problem), problem, decision.fallback,
      [&] { return kernel_name(decision, this_build()); },
      [&](gpu::Stream& stream) { run_attention(problem, decision, workspace, stream); });
}

}  // namespace
}  // namespace fatattn

using namespace fatattn;

fatattn_status fatattn_attention_query(const fatattn_attention_args* args, fatattn_plan* plan) {
  return guarded([&] { query(read_sized(args, "args"), plan); });
}

fatattn_status fatattn_attention(const fatattn_attention_args* args) {
  return guarded([&] { run(read_sized(args, "args")); });
}

fatattn_status fatattn_mla_query(const fatattn_mla_args* args, fatattn_plan* plan) {
  return guarded([&] { query(read_sized(args, "args"), plan); });
}

fatattn_status fatattn_mla(const fatattn_mla_args* args) {
  return guarded([&] { run(read_sized(args, "args")); });
}
