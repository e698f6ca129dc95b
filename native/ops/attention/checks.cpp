#include "ops/attention/checks.h"

#include "api/index_checks.h"

namespace fatattn {
namespace {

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
  check_pages(problem.page_table, index, keys.begin / problem.page_size,
              ceil_div(keys.end, problem.page_size), problem.pages);
}

}  // namespace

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
  expect_apart({{"out", args.out},
                {"lse", args.lse},
                {"max_scores", args.max_scores},
                {"keys_lse", args.keys_lse},
                {"workspace", workspace}},
               {{"q", args.q},
                {"cache", args.cache},
                {"indices", args.indices},
                {"index_lens", args.index_lens},
                {"extra_cache", args.extra_cache},
                {"extra_indices", args.extra_indices},
                {"extra_index_lens", args.extra_index_lens},
                {"sinks", args.sinks},
                {"cache_scale", args.cache_scales},
                {"q_rope", args.q_rope},
                {"k_rope", args.k_rope},
                {"cu_seqlens_q", args.cu_seqlens_q},
                {"kv_lens", args.kv_lens},
                {"page_table", args.page_table}});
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

}  // namespace fatattn
