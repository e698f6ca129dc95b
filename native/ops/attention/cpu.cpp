// Online softmax over tiles of keys. A task takes up to 64 rows of one KV head, so each tile is
// decoded once for all of them. Every inner loop runs along an output, which lets it vectorise.
#include <algorithm>
#include <vector>

#include "common/parallel.h"
#include "ops/attention/kernels.h"
#include "ops/cache/kernels.h"

namespace fatattn {
namespace {

constexpr Features kFeatures = kHasCausal | kHasWindow | kHasSoftcap | kHasSinks | kHasAlibi |
                               kHasMask | kHasPackedQueries | kHasPackedKeys | kHasKeyLengths |
                               kHasPages | kHasScales | kHasLse | kHasSplitRope;

constexpr int kRows = 64;
constexpr int kKeys = 32;

// sums[i] = the sum over j of weights[j] * matrix[j * pitch + i], for kWidth neighbouring i.
template <int kWidth>
void weigh(float (&sums)[kWidth], const float* weights, int count, const float* matrix, int pitch) {
  float local[kWidth] = {};
  for (int j = 0; j < count; ++j) {
#pragma GCC unroll 32
    for (int i = 0; i < kWidth; ++i) local[i] += weights[j] * matrix[j * pitch + i];
  }
  std::copy_n(local, kWidth, sums);
}

void read_row(const RowLayout& layout, const char* row, float* target, int step) {
  with_format(layout.format, [&](auto tag) {
    for (int index = 0; index * kVec8 < layout.channels; ++index) {
      const Vec8 vec8 = read_vec8<decltype(tag)::value>(layout, row, index);
      for (int i = 0; i < kVec8; ++i) target[(index * kVec8 + i) * step] = vec8.values[i];
    }
  });
}

class Task {
 public:
  Task(const AttentionProblem& problem, const Request<int64_t>& request, int kv_head,
       int64_t first_row)
      : problem_(problem),
        request_(request),
        kv_head_(kv_head),
        first_row_(first_row),
        rows_(int(fk::min<int64_t>(request.queries * problem.group - first_row, kRows))),
        first_rope_(round_up(problem.dim(), kVec8)),
        pitch_(first_rope_ + round_up(problem.rope_dim(), kVec8)),
        value_pitch_(round_up(problem.value_dim(), kKeys)),
        queries_(rows_ * pitch_),
        keys_(pitch_ * kKeys),
        values_(kKeys * value_pitch_),
        outputs_(rows_ * value_pitch_) {}

  void run() {
    for (int row = 0; row < rows_; ++row) {
      references_[row] = SoftmaxState().reference;
      rules_[row] = RowRules(problem_, request_, query(row), head(row),
                             problem_.slopes.at(head(row), request_.index));
      const auto read_query = [&](const Rows& q, int first) {
        read_row(q.layout, q.at(request_.index, request_.first_query + query(row), head(row)),
                 &queries_[row * pitch_ + first], 1);
      };
      read_query(problem_.q, 0);
      if (problem_.q_rope) read_query(problem_.q_rope, first_rope_);
    }
    const KeyRange<int64_t> keys = problem_.visible(request_, query(0), query(rows_ - 1));
    for (int64_t first = keys.begin; first < keys.end; first += kKeys) {
      const int count = int(fk::min<int64_t>(keys.end - first, kKeys));
      for (int j = 0; j < count; ++j) {
        const auto read = [&](const Rows& cache, float* target, int step) {
          read_row(cache.layout, problem_.cache_row(cache, request_, first + j, kv_head_), target,
                   step);
        };
        read(problem_.k, &keys_[j], kKeys);
        if (problem_.k_rope) read(problem_.k_rope, &keys_[first_rope_ * kKeys + j], kKeys);
        read(problem_.v, &values_[j * value_pitch_], 1);
      }
      for (int row = 0; row < rows_; ++row) attend(row, first, count);
    }
    const float v_scale = problem_.v_scale.at(kv_head_);
    for (int row = 0; row < rows_; ++row) {
      const RowTarget target(problem_, request_, query(row), head(row),
                             problem_.sinks.at(head(row)));
      for (int first = 0; first < problem_.value_dim(); first += 4) {
        float sums[4];
        for (int i = 0; i < 4; ++i)
          sums[i] = float(outputs_[row * value_pitch_ + first + i]) * v_scale;
        target.write(problem_, {references_[row], float(sums_[row])}, first, sums);
      }
    }
  }

 private:
  int64_t query(int row) const { return (first_row_ + row) / problem_.group; }
  int head(int row) const {
    return kv_head_ * problem_.group + int((first_row_ + row) % problem_.group);
  }

  void attend(int row, int64_t first_key, int count) {
    const auto& rules = rules_[row];
    if (first_key >= rules.keys.end || first_key + count <= rules.keys.begin) return;
    float scores[kKeys];
    weigh(scores, &queries_[row * pitch_], pitch_, keys_.data(), kKeys);

    const float scale = problem_.scale * problem_.k_scale.at(kv_head_);
    float& reference = references_[row];
    float top = reference;
    for (int j = 0; j < count; ++j) {
      scores[j] = rules.apply(problem_, scores[j] * scale, first_key + j, bool(problem_.mask));
      top = fk::max(top, scores[j]);
    }
    const float shrink = std::exp(reference - top);
    reference = top;
    float sum = 0;
    for (int j = 0; j < count; ++j) sum += scores[j] = std::exp(scores[j] - top);
    sums_[row] = sums_[row] * shrink + sum;

    for (int first = 0; first < value_pitch_; first += kKeys) {
      float tile[kKeys];
      weigh(tile, scores, count, &values_[first], value_pitch_);
      double* output = &outputs_[row * value_pitch_ + first];
      for (int i = 0; i < kKeys; ++i) output[i] = output[i] * shrink + tile[i];
    }
  }

  const AttentionProblem& problem_;
  const Request<int64_t> request_;
  const int kv_head_;
  const int64_t first_row_;
  const int rows_, first_rope_, pitch_, value_pitch_;
  std::vector<float> queries_, keys_, values_;  // the keys are transposed
  // One thread walks a whole row, so its running totals are wider than the tiles' own sums.
  std::vector<double> outputs_;
  double sums_[kRows] = {};
  float references_[kRows];
  RowRules<int64_t> rules_[kRows];
};

void run(const AttentionProblem& problem) {
  if (problem.zeroes_padding) kPaddingCpu.run(padding_of(problem));
  if (problem.is_empty()) return;
  std::vector<int64_t> first_block(problem.batch + 1);
  double pairs = 0;
  for (int64_t index = 0; index < problem.batch; ++index) {
    const Request<int64_t> request = problem.request(index);
    first_block[index + 1] = first_block[index] + ceil_div(request.queries * problem.group, kRows);
    pairs += double(request.queries) * double(request.keys);
  }
  const double operations = pairs * problem.heads * (problem.dim() + problem.value_dim());
  parallel_for(first_block.back() * problem.kv_heads, operations, [&](int64_t task) {
    const int64_t block = task / problem.kv_heads;
    const int64_t index =
        std::upper_bound(first_block.begin(), first_block.end(), block) - first_block.begin() - 1;
    Task(problem, problem.request(index), int(task % problem.kv_heads),
         (block - first_block[index]) * kRows)
        .run();
  });
}

}  // namespace

const CpuKernel<AttentionProblem> kAttentionCpu{
    .name = "attention_cpu",
    .features = kFeatures,
    .run = run,
};

const CpuKernel<AttentionProblem> kMlaCpu{
    .name = "mla_cpu",
    .features = kFeatures,
    .run = run,
};

}  // namespace fatattn
