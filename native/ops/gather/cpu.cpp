// A task takes some rows that share their keys, so that each key is decoded once for all of them.
#include <algorithm>
#include <vector>

#include "common/parallel.h"
#include "ops/cache/kernels.h"
#include "ops/gather/kernels.h"

namespace fatattn {
namespace {

constexpr int kTaskRows = 32;

float dot(const float* a, const float* b, int count) {
  float sums[kVec8] = {};  // apart, so that it vectorises
  for (int first = 0; first < count; first += kVec8)
    for (int i = 0; i < kVec8; ++i) sums[i] += a[first + i] * b[first + i];
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

void attend(const GatherProblem& problem, const GatherPart& part) {
  const int channels = problem.pool().channels, pitch = round_up(channels, kVec8);
  const float cache_scale = problem.k_scale.at(0), scale = problem.scale * cache_scale;
  std::vector<float> queries(part.rows * pitch), key_row(pitch);
  std::vector<double> outputs(part.rows * pitch), sums(part.rows);
  std::vector<float> references(part.rows, kLowestFloat);
  for (int row = 0; row < part.rows; ++row)
    for (int channel = 0; channel < channels; ++channel)
      queries[row * pitch + channel] = problem.query_value(part, row, channel);

  for (int32_t key = 0; key < part.end; ++key) {
    const auto place = problem.place_of(part, key, problem.entry_of(part, key));
    if (!place.is_real) continue;
    for (int channel = 0; channel < channels; ++channel)
      key_row[channel] = problem.key_value(place, channel);
    for (int row = 0; row < part.rows; ++row) {
      if (key >= problem.end_for(part, row)) continue;
      const float score = dot(&queries[row * pitch], key_row.data(), pitch) * scale;
      const float top = fk::max(references[row], score);
      const double shrink = std::exp(references[row] - top), weight = std::exp(score - top);
      references[row] = top;
      sums[row] = sums[row] * shrink + weight;
      double* output = &outputs[row * pitch];
      for (int i = 0; i < pitch; ++i) output[i] = output[i] * shrink + weight * key_row[i];
    }
  }
  for (int row = 0; row < part.rows; ++row) {
    const SoftmaxState state{references[row], float(sums[row])};
    if (problem.has_statistics) problem.write_statistics(part, row, state);
    for (int first = 0; first < problem.value_dim(); first += 4) {
      float quad[4];
      for (int i = 0; i < 4; ++i) quad[i] = float(outputs[row * pitch + first + i]) * cache_scale;
      problem.target(part, row).write(problem, state, first, quad);
    }
  }
}

void gather_on_cpu(const GatherProblem& problem) {
  if (problem.is_empty()) return;
  if (problem.zeroes_padding) kPaddingCpu.run(padding_of(problem));
  std::vector<GatherPart> tasks;
  double pairs = 0;
  for (int32_t index = 0; index < (problem.has_lists ? problem.tokens() : problem.batch); ++index) {
    const auto request = problem.has_lists ? Request<int32_t>{} : problem.request(index);
    GatherPart part = problem.has_lists ? problem.listed_part(index) : problem.dense_part(request);
    for (const int32_t rows = part.rows; part.first_row < rows; part.first_row += kTaskRows) {
      part.rows = fk::min(rows - part.first_row, kTaskRows);
      if (!problem.has_lists)
        part.end = fk::min(request.keys, problem.end_for(part, part.rows - 1));
      tasks.push_back(part);
      pairs += double(part.rows + 4) * part.end;
    }
  }
  parallel_for(int64_t(tasks.size()), 2 * pairs * problem.pool().channels,
               [&](int64_t task) { attend(problem, tasks[task]); });
}

}  // namespace

const CpuKernel<GatherProblem> kGatherCpu{
    .name = "mla_gather_cpu", .features = kGatherFeatures, .run = gather_on_cpu};

}  // namespace fatattn
