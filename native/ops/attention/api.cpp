#include "api/index_checks.h"
#include "api/overlap.h"
#include "ops/attention/args.h"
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

void check_request(const AttentionProblem& problem, int64_t index) {
  if (problem.cu_seqlens_q) {
    const int64_t queries =
        checked_length("cu_seqlens_q", problem.cu_seqlens_q, index, problem.packed_queries);
    if (problem.mask && queries > problem.mask.queries) {
      bad_value("cu_seqlens_q gives sequence ", index, " ", queries,
                " queries, but the mask covers ", problem.mask.queries);
    }
  }
  int64_t capacity = problem.max_keys;
  if (problem.cu_seqlens_k) {
    capacity = checked_length("cu_seqlens_k", problem.cu_seqlens_k, index, problem.packed_keys);
  }
  if (problem.kv_lens) {
    const int64_t keys = problem.kv_lens.at(index);
    if (keys < 0 || keys > capacity) {
      bad_value("kv_lens[", index, "] is ", keys, "; it must be from 0 to ", capacity,
                ", which is what the cache holds");
    }
  }

  const auto request = problem.request(index);
  if (problem.mask && request.keys > problem.mask.keys) {
    bad_value(problem.kv_lens ? "kv_lens" : "cu_seqlens_k", " gives sequence ", index, " ",
              request.keys, " keys, but the mask covers ", problem.mask.keys);
  }
  if (!problem.page_table || request.queries == 0) return;
  const auto keys = problem.visible<int64_t>(request, 0, request.queries - 1);
  if (keys.begin == keys.end) return;
  for (int64_t entry = keys.begin / problem.page_size; entry * problem.page_size < keys.end;
       ++entry) {
    const int64_t page = problem.page_table.at(entry, index);
    if (page < 0 || page >= problem.pages) {
      bad_value("page_table[", index, ", ", entry, "] is ", page, ", but the pool has ",
                problem.pages, " pages");
    }
  }
}

void check_lengths(const Call& call, AttentionProblem problem, int64_t table_width) {
  if (!checks_contents(call)) return;
  HostCopies copies(call);
  copies.fetch(problem.cu_seqlens_q, problem.batch + 1);
  copies.fetch(problem.cu_seqlens_k, problem.batch + 1);
  copies.fetch(problem.kv_lens, problem.batch);
  copies.fetch(problem.page_table, table_width, problem.batch);
  for (int64_t index = 0; index < problem.batch; ++index) check_request(problem, index);
}

// The rest of a workspace depends on neither the batch nor the keys, and a caller may count on
// that.
void check_slab(AttentionProblem& problem, const TunedTarget& target, uint64_t given_bytes) {
  if (!slab_bytes(problem, target) || given_bytes >= workspace_bytes(problem, target)) return;
  problem.lacks_slab = true;
  if (given_bytes >= workspace_bytes(problem, target))
    log_once(
        "attention reads a prompt's cache in place, which is slower: the workspace is smaller than "
        "the query's size.");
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
  check_scales(call, problem.k_scale, problem.v_scale, problem.kv_heads);
  call.run<AttentionDecision>(
      operation_of(problem), cpu_kernel(problem), problem,
      [&](void* workspace, uint64_t bytes) { check_overlaps(args, bytes_at(workspace, bytes)); });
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
