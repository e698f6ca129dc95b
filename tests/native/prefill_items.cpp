// Plans random ragged prompts for several cards, and walks their items as the kernels would. Every
// row must meet every key that it sees exactly once.
#include <cstdio>
#include <map>
#include <random>
#include <vector>

#include "ops/attention/decision.h"
#include "ops/attention/prefill/params.h"

using namespace fatattn;

namespace {

Indices indices_of(const std::vector<int32_t>& values) {
  return {reinterpret_cast<const char*>(values.data()), 0, 4, true, false};
}

bool covers_each_key_once(const AttentionProblem& problem, const PassPlan& plan) {
  const PrefillParams params{problem, plan.split, plan.get<PrefillState>().config};
  const int tile_keys = params.config.tile_keys.value();
  struct Met {
    int keys, parts, expected_parts;
  };
  std::map<std::tuple<int, int, int>, Met> met;
  for (int item = 0; item < params.config.items; ++item) {
    PrefillWork work;
    if (!work.find(params, item)) continue;
    for (int row = 0; row < work.rows; ++row) {
      const auto [query, head] = work.row(params.config, row);
      const auto keys = problem.visible(work.request, query, query);
      Met& own = met[{work.request.index, query, head}];
      own.keys += fk::max(fk::min(keys.end, work.end_tile * tile_keys) -
                              fk::max(keys.begin, work.first_tile * tile_keys),
                          0);
      own.parts += 1;
      own.expected_parts = work.parts;
    }
  }
  size_t rows = 0;
  for (int index = 0; index < problem.batch; ++index) {
    const SplitRequest request = problem.request(index);
    for (int i = 0; plan.split.serves(request) && i < request.queries * problem.heads;
         ++i, ++rows) {
      const int query = i / problem.heads;
      const auto keys = problem.visible(request, query, query);
      const Met own = met[{index, query, i % problem.heads}];
      if (own.keys != keys.end - keys.begin || !own.parts || own.parts != own.expected_parts)
        return false;
    }
  }
  return rows == met.size();
}

}  // namespace

int main() {
  Build build{};
  build.targets = parse_images("80-real 90-real");
  for (KernelGroup& group : build.groups) group = {"", true, build.targets};
  std::mt19937 random(1);
  const auto below = [&](int end) { return int(random() % end); };
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<int32_t> offsets{0}, lengths;
    AttentionProblem problem{};
    problem.batch = 1 + below(6);
    problem.max_queries = 40 + below(400);
    problem.max_keys = 1 + below(5000);
    for (int i = 0; i < problem.batch; ++i) {
      offsets.push_back(offsets.back() + (below(3) ? below(int(problem.max_queries) + 1) : 1));
      lengths.push_back(below(int(problem.max_keys) + 1));
    }
    if (below(3)) problem.cu_seqlens_q = indices_of(offsets);
    problem.packed_queries =
        problem.cu_seqlens_q ? fk::max<int64_t>(offsets.back(), problem.max_queries) : 0;
    // The hints are often too low.
    problem.likely_queries = problem.max_queries / (problem.cu_seqlens_q ? 1 + below(2) : 1) +
                             20 * bool(problem.cu_seqlens_q);
    problem.likely_keys = 1 + below(int(problem.max_keys));
    if (problem.cu_seqlens_q) problem.max_queries = problem.packed_queries += 20;
    problem.kv_lens = indices_of(lengths);
    problem.window_left = below(2) ? below(600) : 5000;
    problem.window_right = below(2) ? 0 : below(5000);
    problem.kv_heads = 1 + below(5);
    problem.group = 1 + below(7);
    problem.heads = problem.kv_heads * problem.group;
    problem.q.layout = {Type::kBf16, 16, 64 << below(3), 2, 0};
    problem.q.token_stride = 512;
    problem.k = problem.v = problem.q;

    Device device = typical_device(below(2) ? 90 : 86);
    device.multiprocessors = 1 + below(150);
    Options options;
    options.splits = below(3) ? 0 : below(9);
    const AttentionDecision decision(problem, {build, device, options});
    if (covers_each_key_once(problem, decision.parts.back().selection.plan)) continue;
    std::printf("trial %d misses or repeats a key\n", trial);
    return 1;
  }
}
