#include <vector>

#include "common/parallel.h"
#include "ops/kda/kernels.h"

namespace fatattn {
namespace {

constexpr int kLanes = 8;  // independent partial sums, which the compiler turns into vectors

// One head of one sequence. Rows are padded with zeros to whole lanes.
class Recurrence {
 public:
  Recurrence(const KdaProblem& problem, int64_t index, int head)
      : problem_(problem),
        index_(index),
        sequence_(problem.sequence(index, problem.start_slot(index))),
        head_(head),
        width_(round_up(problem.dim(), kLanes)),
        state_(size_t(problem.value_dim()) * width_) {}

  void run() {
    if (sequence_.is_padding()) return write_zeros();
    for_each_state_element(problem_.initial_state, sequence_.slot,
                           [&](char* row, int channel, float& value) {
                             value = problem_.initial_state.read(row, channel);
                           });
    for (int64_t token = -1; token < sequence_.tokens; ++token) {
      if (token >= 0) advance(token);
      for_each_state_element(problem_.final_state,
                             problem_.slot_after(index_, token, sequence_.tokens, sequence_.slot),
                             [&](char* row, int channel, float& value) {
                               problem_.final_state.write(row, channel, value);
                             });
    }
  }

 private:
  char* row_of(const Rows& rows, int64_t token, int head) const {
    return rows.at(sequence_.outer, sequence_.first + token, head);
  }

  void write_zeros() const {
    for (int64_t token = 0; token < sequence_.tokens; ++token) {
      char* out = row_of(problem_.out, token, head_);
      for (int row = 0; row < problem_.value_dim(); ++row) problem_.out.write(out, row, 0);
    }
  }

  template <class Action>
  void for_each_state_element(const Rows& states, int64_t slot, Action action) {
    if (!states || slot < 0) return;
    for (int64_t row = 0; row < problem_.value_dim(); ++row) {
      char* stored = states.at(slot, row, head_);
      for (int channel = 0; channel < problem_.dim(); ++channel) {
        action(stored, channel, state_[row * width_ + channel]);
      }
    }
  }

  float dot(const float* a, const float* b) const {
    float sums[kLanes] = {}, total = 0;
    for (int first = 0; first < width_; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[first + lane] * b[first + lane];
    }
    for (const float sum : sums) total += sum;
    return total;
  }

  void read_normalized(const Rows& rows, int64_t token, float* target) const {
    const char* row = row_of(rows, token, head_ / problem_.group);
    for (int channel = 0; channel < problem_.dim(); ++channel) {
      target[channel] = rows.read(row, channel);
    }
    const float factor = problem_.normalizer(dot(target, target));
    for (int channel = 0; channel < problem_.dim(); ++channel) target[channel] *= factor;
  }

  void advance(int64_t token) {
    float query[kMaxKdaDim] = {}, key[kMaxKdaDim] = {}, decay[kMaxKdaDim] = {};
    read_normalized(problem_.q, token, query);
    read_normalized(problem_.k, token, key);
    const char* gates = row_of(problem_.g, token, head_);
    const float rate = problem_.gate_rate(head_);
    for (int channel = 0; channel < problem_.dim(); ++channel) {
      const float gate = problem_.g.read(gates, channel) + problem_.gate_bias(head_, channel);
      decay[channel] = expf(problem_.log_decay(gate, rate));
    }
    const float strength =
        problem_.write_strength(problem_.beta.read(row_of(problem_.beta, token, head_)));
    const char* values = row_of(problem_.v, token, head_);
    char* out = row_of(problem_.out, token, head_);

    for (int row = 0; row < problem_.value_dim(); ++row) {
      float* state = &state_[row * width_];
      for (int channel = 0; channel < width_; ++channel) state[channel] *= decay[channel];
      const float update = strength * (problem_.v.read(values, row) - dot(state, key));
      for (int channel = 0; channel < width_; ++channel) state[channel] += update * key[channel];
      problem_.out.write(out, row, problem_.scale * dot(state, query));
    }
  }

  const KdaProblem& problem_;
  const int64_t index_;
  const Sequence<int64_t> sequence_;
  const int head_, width_;
  std::vector<float> state_;
};

void run(const KdaProblem& problem) {
  const double operations = 4.0 * double(problem.total_tokens + problem.batch) * problem.heads *
                            problem.dim() * problem.value_dim();
  parallel_for(problem.sequences() * problem.heads, operations, [&](int64_t task) {
    Recurrence(problem, task / problem.heads, int(task % problem.heads)).run();
  });
}

void run_conv(const ConvProblem& problem) {
  constexpr int kOperationsPerValue = 40;
  const double operations = double(problem.total_tokens) * problem.channels() * kOperationsPerValue;
  parallel_for(problem.tasks(), operations, [&](int64_t task) {
    for (int channel = 0; channel < problem.channels(); ++channel)
      ConvChannels<Type::kNone>(problem, channel).run(task);
  });
}

void run_norm(const NormProblem& problem) {
  constexpr int kOperationsPerValue = 30;
  const double operations = double(problem.rows()) * problem.channels() * kOperationsPerValue;
  parallel_for(problem.rows(), operations, [&](int64_t index) {
    const NormProblem::Row row = problem.row(index);
    double squares = 0;
    for (int i = 0; i < problem.channels(); ++i) squares += std::pow(problem.x.read(row.x, i), 2);
    const float factor = problem.normalizer(float(squares));
    for (int i = 0; i < problem.channels(); ++i) {
      problem.out.write(row.out, i,
                        problem.result(factor * problem.x.read(row.x, i),
                                       problem.weight.read(problem.weight.data, i),
                                       problem.gate.read(row.gate, i)));
    }
  });
}

}  // namespace

const CpuKernel<ConvProblem> kConvCpu{.name = "neighbours_cpu_conv", .run = run_conv};
const CpuKernel<NormProblem> kNormCpu{.name = "neighbours_cpu_norm", .run = run_norm};

const CpuKernel<KdaProblem> kKdaCpu{
    .name = "kda_cpu",
    .features = kHasGateActivation | kHasGateBias | kHasLowerBound | kHasScalarGate |
                kHasBetaLogits | kHasNormalization | kHasInitialState | kHasFinalState |
                kHasStateIndices | kHasPackedTokens | kHasZeroPadding | kHasDrafts,
    .run = run,
};

}  // namespace fatattn
