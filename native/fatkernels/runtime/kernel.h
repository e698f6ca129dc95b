// The contract between an operation and its kernels.
#pragma once

#include <span>
#include <string>

#include "fatkernels/runtime/gpu.h"
#include "fatkernels/runtime/target.h"

namespace fk {

// Optional arguments, as bits. An operation that has any defines them, beside a function
//   template <class Use> void features_of(const Problem&, Use use)
// that calls use(bit, whether the problem has it, the refusal of a kernel that lacks it) for each.
using Features = uint64_t;

// The refusal for the first feature that the problem has and `implemented` does not; null if none.
template <class Problem>
const char* feature_refusal(const Problem& problem, Features implemented) {
  const char* first = nullptr;
  const auto use = [&](Features feature, bool is_used, const char* refusal) {
    if (!(implemented & feature) && is_used && !first) first = refusal;
  };
  if constexpr (requires { features_of(problem, use); }) features_of(problem, use);
  return first;
}

// For kernels that take the problem itself.
template <class Problem, class PlanType>
void launch_with_problem(const Problem& problem, const PlanType& plan, void*, gpu::Stream& stream) {
  for (const Launch& launch : plan.launches()) stream.launch(launch, &problem);
}

// An operation may extend the Target and the Plan with what all of its kernels share.
template <class ProblemType, class TargetType = fk::Target, class PlanType = fk::Plan>
struct Kernel {
  using Problem = ProblemType;
  using Target = TargetType;
  using Plan = PlanType;

  Group group;
  Tier tier;
  int min_sm = 0;         // if its tier's instructions are not enough
  Features features = 0;  // that it implements; a problem with any other is refused
  // Why it cannot take these sizes, types or strides, as static text; null if it can.
  const char* (*refusal)(const Problem&, const Target&) = nullptr;
  void (*plan)(const Problem&, const Target&, Plan&);  // needs no GPU
  void (*launch)(const Problem&, const Plan&, void* workspace, gpu::Stream&) = launch_with_problem;
  std::string (*variant_name)(int variant) = nullptr;

  bool runs_on(int sm) const { return has_tier(sm, tier) && sm >= min_sm; }
};

// One for arrays on the CPU.
template <class Problem>
struct CpuKernel {
  const char* name;
  Features features = 0;
  void (*run)(const Problem&);
};

// The address of a kernel that another file defines as `extern const`, in the same namespace.
#define FK_KERNEL(Type, name) \
  [] {                        \
    extern const Type name;   \
    return &name;             \
  }()

template <class K>
struct KernelList {
  const char* operation;
  std::span<const K* const> kernels;  // best first
  // The tensor-core kernel that takes the most; by default, the last that the GPU could run. The
  // simt tier is then a fallback, and this kernel's refusal is the cause.
  const K* broadest = nullptr;
  bool (*is_meant_for_simt)(const typename K::Problem&, const typename K::Target&) = nullptr;
  // The operation's own reason to pass over a kernel, or null.
  const char* (*veto)(const K&, const typename K::Problem&, const typename K::Target&) = nullptr;
};

}  // namespace fk
