// Plans random ragged prompts for several cards, and walks their items and their gangs as the
// kernels would. Every row must meet every key that it sees exactly once, with each part in a
// record of its own.
#include <cstdio>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "ops/attention/common/workspace.h"
#include "ops/attention/decision.h"
#include "ops/attention/prefill/slabs.h"

using namespace fatattn;

namespace {

Indices indices_of(const std::vector<int32_t>& values) {
  return {reinterpret_cast<const char*>(values.data()), 0, 4, true, false};
}

std::vector<PrefillWork> items_of(const PrefillParams& params) {
  std::vector<PrefillWork> all;
  for (int item = 0; item < params.config.items; ++item) {
    Piece piece;
    if (PrefillWork::find(params, item, piece)) all.emplace_back().adopt(params, piece, 0);
  }
  return all;
}

// Empty if a block would take much longer than a range.
std::vector<PrefillWork> pieces_of(const PrefillParams& params) {
  const auto& [problem, split, config] = params;
  Survey survey{};
  for (int index = 0; index < problem.batch; ++index)
    survey.add(problem, split, config, problem.request(index));
  int candidate = 0;
  while (survey.allot(survey.range_size(config, candidate)).places() > config.places) ++candidate;
  const float range_size = survey.range_size(config, candidate);
  std::vector<PrefillWork> all;
  for (int place = 0; place < config.places; ++place) {
    GangCursor cursor(survey, survey.allot(range_size), place);
    if (cursor.begins_in(0, survey.length(cursor.width())))
      cursor.seek(problem, split, config, 0, 0, [](bool condition) { return condition; });
    int keys = 0;
    for (Piece piece; cursor.has_more(problem);) {
      if (!cursor.is_on_line(split, config, problem.request(cursor.request()))) {
        cursor.pass_over(1);
      } else if (cursor.take(problem, split, config, piece)) {
        all.emplace_back().adopt(params, piece, 0);
        keys +=
            fk::max(all.back().end_tile - all.back().first_tile - 2, 0) * config.tile_keys.value();
      }
    }
    if (float(keys >> config.position_bits) > 1.25f * range_size + 2 * config.snap) return {};
  }
  return all;
}

bool covers_each_key_once(const PrefillParams& params, const std::vector<PrefillWork>& all,
                          const float* end_of_records) {
  const AttentionProblem& problem = params.problem;
  const int tile_keys = params.config.tile_keys.value();
  struct Met {
    int keys, parts, expected_parts;
  };
  std::map<std::tuple<int, int, int>, Met> met;
  std::set<const float*> records;
  for (const PrefillWork& work : all) {
    for (int row = 0; row < work.rows; ++row) {
      const float* record = work.own_record(params, row);
      if (!work.is_whole() &&
          (!records.insert(record).second || record + params.split.record_floats > end_of_records))
        return false;
      const auto [query, head] = work.row(params.config, row);
      const auto keys = problem.visible(work.request, query, query);
      Met& own = met[{work.request.index, query, head}];
      own.keys += fk::max(fk::min(keys.end, work.end_tile * tile_keys) -
                              fk::max(keys.begin, work.first_tile * tile_keys),
                          0);
      own.parts += 1;
      own.expected_parts = work.slots.count;
    }
  }
  size_t rows = 0;
  for (int index = 0; index < problem.batch; ++index) {
    const SplitRequest request = problem.request(index);
    for (int i = 0; params.split.serves(request) && i < request.queries * problem.heads;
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
  int with_gangs = 0;
  for (int trial = 0; trial < 400; ++trial) {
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
    const TunedTarget target(build, device, options);
    const AttentionDecision decision(problem, target);
    const PassPlan& plan = decision.parts.back().selection.plan;
    const PrefillParams params{problem, plan.split, plan.get<PrefillState>().config};
    // The records start at null.
    const auto* end = reinterpret_cast<const float*>(partial_bytes(problem, target));
    with_gangs += params.config.places > 0;
    if (covers_each_key_once(params, items_of(params), end) &&
        (!params.config.places || covers_each_key_once(params, pieces_of(params), end)))
      continue;
    std::printf("trial %d misses or repeats a key or a record\n", trial);
    return 1;
  }
  return with_gangs < 100;
}
