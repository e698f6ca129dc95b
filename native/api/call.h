// Where a call runs, with which options, and how a query reports back.
#pragma once

#include <optional>

#include "api/entry.h"
#include "api/tensor.h"
#include "log/recorder.h"
#include "log/trace_range.h"
#include "tuning/tuned_target.h"

namespace fatattn {

template <class Problem>
void expect_features(const CpuKernel<Problem>& kernel, const Problem& problem) {
  if (const char* refusal = feature_refusal(problem, kernel.features))
    fail(Status::kNoKernel, kernel.name, " does not take this call: ", refusal, ".");
}

// Each operation defines usage_of and describe for its problem.
class Call {
 public:
  Call(const fatattn_call& raw, Purpose purpose);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  bool is_on_cpu() const { return !target_; }
  const Options& options() const { return options_; }
  const TunedTarget& target() const { return *target_; }

  // Refuses a forced tier that belongs to the other kind of device.
  void check_tier() const;

  // The caller's workspace, if it holds `bytes`.
  void* workspace(uint64_t bytes) const;

  gpu::Stream stream() const { return {raw_.device_ordinal, raw_.stream, target_->sm >= 90}; }

  template <class Problem>
  void run_on_cpu(Operation operation, const CpuKernel<Problem>& kernel,
                  const Problem& problem) const {
    expect_features(kernel, problem);
    const TraceRange range(name_of(operation));
    if (!is_logged()) return kernel.run(problem);
    recorder::run_on_cpu({usage_of(operation, problem), kernel.name, nullptr}, own_log(),
                         [&] { kernel.run(problem); });
  }

  // `launch` takes a Stream. The decision has a fallback, and a name that only a log asks for.
  template <class Problem, class Decision, class Launcher>
  void run_on_gpu(Operation operation, const Problem& problem, const Decision& decision,
                  Launcher launch) const {
    const TraceRange range(name_of(operation));
    gpu::Stream own_stream = stream();
    if (decision.fallback) warn_once(name_of(operation), decision.fallback);
    if (!is_logged()) return launch(own_stream);
    recorder::run_on_gpu(
        {usage_of(operation, problem), decision.name(this_build()), decision.fallback}, own_log(),
        own_stream, [&] { launch(own_stream); });
  }

  // The whole run of an operation that has tiers. `check_overlaps` takes the workspace's bytes.
  template <class Decision, class Problem, class Check>
  void run(Operation operation, const CpuKernel<Problem>& on_cpu, const Problem& problem,
           Check check_overlaps) const {
    if (is_on_cpu()) {
      check_overlaps(nullptr, 0);
      return run_on_cpu(operation, on_cpu, problem);
    }
    const Decision decision(problem, target());
    void* memory = workspace(decision.workspace_bytes);
    check_overlaps(memory, decision.workspace_bytes);
    run_on_gpu(operation, problem, decision,
               [&](gpu::Stream& own) { decision.launch(problem, memory, own); });
  }

 private:
  bool is_logged() const {
    return options_.logs_calls || recorder::open_logs.load(std::memory_order_relaxed);
  }
  Tally* own_log() const;

  void aim_at(const Device& card);

  fatattn_call raw_;
  Options options_;
  Device model_;
  std::optional<TunedTarget> target_;
};

// A query's answer on its way into the caller's struct.
class PlanWriter {
 public:
  explicit PlanWriter(fatattn_plan* plan);

  bool wants_explanation() const { return known_.explanation_bytes > 0; }
  bool wants_kernel() const { return size_ > offsetof(fatattn_plan, kernel); }
  void explain(const std::string& text) const;
  void write(Tier tier, const std::string& kernel, uint64_t workspace_bytes = 0,
             const char* fallback = nullptr);

  // The whole answer of an operation that has tiers.
  template <class Decision, class Problem>
  void answer(const Call& call, const CpuKernel<Problem>& on_cpu, const Problem& problem) {
    call.check_tier();
    if (call.is_on_cpu()) {
      expect_features(on_cpu, problem);
      if (wants_explanation())
        explain(concat(describe(problem), "kernel:    ", on_cpu.name, " (tier cpu)\n"));
      return write(Tier::kCpu, on_cpu.name);
    }
    const Decision decision(problem, call.target(), wants_kernel() || wants_explanation());
    if (wants_explanation()) explain(describe(problem) + decision.explain(problem, call.target()));
    write(decision.tier(), wants_kernel() ? decision.name(this_build()) : "",
          decision.workspace_bytes, decision.fallback);
  }

 private:
  fatattn_plan* given_;
  size_t size_;
  fatattn_plan known_{};
};

}  // namespace fatattn
