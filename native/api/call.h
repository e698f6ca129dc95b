// Where a call runs, with which options, and how a query reports back.
#pragma once

#include <optional>

#include "api/entry.h"
#include "api/tensor.h"
#include "cpu/cpu.h"
#include "dispatch/explain.h"
#include "fatkernels/runtime/gpu.h"
#include "log/recorder.h"
#include "log/trace_range.h"

namespace fatattn {

class Call {
 public:
  Call(const fatattn_call& raw, Purpose purpose);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  bool is_on_cpu() const { return !target_; }
  const Options& options() const { return options_; }
  const Target& target() const { return *target_; }

  // Refuses a forced tier that belongs to the other kind of device.
  void check_tier() const;

  // The caller's workspace, if it holds `bytes`.
  void* workspace(uint64_t bytes) const;

  gpu::Stream stream() const { return {raw_.device_ordinal, raw_.stream, target_->sm >= 90}; }

  template <class Problem>
  void run_on_cpu(Operation operation, const Problem& problem) const {
    const TraceRange range(name_of(operation));
    if (!is_logged()) return cpu::run(problem);
    recorder::run_on_cpu({usage_of(operation, problem), plain_kernel_name(operation), nullptr},
                         own_log(), [&] { cpu::run(problem); });
  }

  // `launch` takes a Queue. `name` gives the kernel's, and is called only for a log.
  template <class Problem, class Name, class Launcher>
  void run_on_gpu(Operation operation, const Problem& problem, const char* fallback, Name name,
                  Launcher launch) const {
    const TraceRange range(name_of(operation));
    gpu::Stream own_stream = stream();
    if (!is_logged()) return launch(own_stream);
    recorder::run_on_gpu({usage_of(operation, problem), name(), fallback}, own_log(), own_stream,
                         [&] { launch(own_stream); });
  }

  // Of an operation that has one kernel on this kind of device.
  std::string plain_kernel_name(Operation operation) const;

 private:
  bool is_logged() const {
    return options_.logs_calls || recorder::open_logs.load(std::memory_order_relaxed);
  }
  Tally* own_log() const;

  void aim_at(const Device& card);

  fatattn_call raw_;
  Options options_;
  Device model_;
  std::optional<Target> target_;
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

  template <class Problem>
  void write_for_cpu(const std::string& kernel, const Problem& problem) {
    if (wants_explanation()) {
      explain(concat(describe(problem), "kernel:    ", kernel, " (tier cpu)\n"));
    }
    write(Tier::kCpu, kernel);
  }

 private:
  fatattn_plan* given_;
  size_t size_;
  fatattn_plan known_{};
};

// Answers the query of an operation with one CPU kernel and one SIMT kernel.
void report_cache_plan(const Call& call, Operation operation, fatattn_plan* plan);

template <class Problem>
void run_cache_kernel(const Call& call, Operation operation, const Problem& problem) {
  if (call.is_on_cpu()) return call.run_on_cpu(operation, problem);
  const CacheVariant variant = operation == Operation::kMerge ? kMergeVariant : kConvertVariant;
  call.run_on_gpu(
      operation, problem, nullptr, [&] { return call.plain_kernel_name(operation); },
      [&](gpu::Stream& stream) {
        stream.launch(select_cache(variant, problem.units(), call.target()), &problem);
      });
}

}  // namespace fatattn
