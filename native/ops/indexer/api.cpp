#include "api/index_checks.h"
#include "api/overlap.h"
#include "ops/indexer/args.h"
#include "ops/indexer/kernels.h"

namespace fatattn {
namespace {

void check_request(const IndexerProblem& problem, int32_t request) {
  if (problem.cu_seqlens_q)
    checked_length("cu_seqlens_q", problem.cu_seqlens_q, request, problem.rows);
  const auto sequence = problem.sequence(request);
  int64_t most = 0;
  for (int32_t query = 0; query < sequence.queries; ++query) {
    const int64_t keys = problem.lengths.at(sequence.first_token + query, request);
    if (keys < 0 || keys > problem.max_keys) {
      bad_value("kv_lens holds ", keys, " for request ", request, "; it must be from 0 to ",
                problem.max_keys, ", which is what the page table holds");
    }
    most = fk::max(most, keys);
  }
  check_pages(problem.page_table, request, 0, ceil_div(most, problem.page_size.value()),
              problem.pool.pages);
}

void check_contents(const Call& call, IndexerProblem problem, int64_t table_width) {
  if (!checks_contents(call)) return;
  HostCopies copies(call);
  copies.fetch(problem.cu_seqlens_q, problem.batch + 1);
  copies.fetch(problem.lengths, problem.max_queries, problem.batch);
  copies.fetch(problem.page_table, table_width, problem.batch);
  for (int32_t request = 0; request < problem.batch; ++request) check_request(problem, request);
}

}  // namespace
}  // namespace fatattn

using namespace fatattn;

fatattn_status fatattn_select_keys_query(const fatattn_select_keys_args* given,
                                         fatattn_plan* plan) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    PlanWriter writer(plan);
    const IndexerProblem problem = read_indexer(args, Purpose::kQuery);
    writer.answer<IndexerDecision>({args.call, Purpose::kQuery}, kIndexerCpu, problem);
  });
}

fatattn_status fatattn_select_keys(const fatattn_select_keys_args* given) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const IndexerProblem problem = read_indexer(args, Purpose::kRun);
    const Call call(args.call, Purpose::kRun);
    call.check_tier();
    check_contents(call, problem, args.page_table.shape[1]);
    const auto check_overlaps = [&](void* workspace, uint64_t bytes) {
      const fatattn_tensor used = bytes_at(workspace, bytes);
      expect_apart({{"out", args.out}, {"workspace", used}}, {{"q", args.q},
                                                              {"weights", args.weights},
                                                              {"pool", args.pool},
                                                              {"cu_seqlens_q", args.cu_seqlens_q},
                                                              {"kv_lens", args.kv_lens},
                                                              {"page_table", args.page_table}});
    };
    call.run<IndexerDecision>(Operation::kSelectKeys, kIndexerCpu, problem, check_overlaps);
  });
}
