// A task scores one query's keys, and chooses among them.
#include <algorithm>
#include <numeric>
#include <vector>

#include "common/parallel.h"
#include "ops/indexer/kernels.h"

namespace fatattn {
namespace {

std::vector<uint32_t> ranks_of(const IndexerProblem& problem, const IndexerProblem::Query& query) {
  const int heads = problem.heads;
  std::vector<float> queries(kIndexDim * heads), weights(heads), dots(heads);  // heads innermost
  for (int head = 0; head < heads; ++head) {
    const char* row = problem.q.at(query.request, query.token, head);
    for (int channel = 0; channel < kIndexDim; ++channel)
      queries[channel * heads + head] = from_e4m3(row[channel * problem.q.layout.channel_stride]);
    weights[head] = load_as<float>(problem.weights.at(query.request, query.token, head));
  }
  std::vector<uint32_t> ranks(query.seen);
  for (int32_t key = 0; key < query.seen; ++key) {
    const LatentRow row = problem.key_row(problem.page_entry(query.request, key), key);
    std::fill(dots.begin(), dots.end(), 0.0f);
    for (int channel = 0; channel < kIndexDim; ++channel) {
      const float value = from_e4m3(row.head[channel]);
      for (int head = 0; head < heads; ++head)
        dots[head] += queries[channel * heads + head] * value;
    }
    float sum = 0;
    for (int head = 0; head < heads; ++head)
      sum += weights[head] * (dots[head] < 0 ? 0 : dots[head]);
    ranks[key] = rank_of(sum * load_as<float>(row.tail));
  }
  return ranks;
}

void select_row(const IndexerProblem& problem, int32_t row) {
  const auto query = problem.query(row);
  std::vector<int32_t> positions(query.seen);
  std::iota(positions.begin(), positions.end(), 0);
  if (query.seen > problem.top) {
    const std::vector<uint32_t> ranks = ranks_of(problem, query);
    const auto end = positions.begin() + problem.top;
    std::nth_element(positions.begin(), end, positions.end(), [&](int32_t a, int32_t b) {
      return ranks[a] != ranks[b] ? ranks[a] > ranks[b] : a < b;
    });
    std::sort(positions.begin(), end);
  }
  for (int32_t index = 0; index < problem.top; ++index)
    problem.write(query, index, index < query.seen ? problem.slot_of(query, positions[index]) : -1);
}

void select_on_cpu(const IndexerProblem& problem) {
  parallel_for(problem.rows, double(problem.rows) * problem.max_keys * problem.heads * kIndexDim,
               [&](int64_t row) { select_row(problem, int32_t(row)); });
}

}  // namespace

const CpuKernel<IndexerProblem> kIndexerCpu{.name = "indexer_cpu", .run = select_on_cpu};

}  // namespace fatattn
