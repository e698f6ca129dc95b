// The kernels: what each takes, and how it is launched.
#pragma once

#include "fatkernels/runtime/operation.h"
#include "problem.h"

inline const char* tensor_core_refusal(const Problem& p, const fk::Target&) {
  if (p.rows % 16 || p.columns % 16) return "it needs sizes that are multiples of 16";
  if (p.columns > INT32_MAX) return "it needs fewer than 2^31 columns";
  return (uintptr_t(p.x) | uintptr_t(p.out)) % 32 ? "it needs 32-byte aligned arrays" : nullptr;
}

template <fk::Group kGroup, int kThreads>
void plan_tiles(const Problem& p, const fk::Target&, fk::Plan& plan) {
  const int64_t tiles = (p.rows + 15) / 16;
  plan.add_main({.group = kGroup, .grid = {tiles, int(tiles)}, .threads = kThreads});
}

constexpr fk::Kernel<Problem> kTensorCores{.group = fk::Group::tensor_cores,
                                           .tier = fk::Tier::kMma,
                                           .refusal = tensor_core_refusal,
                                           .plan = plan_tiles<fk::Group::tensor_cores, 32>};
constexpr fk::Kernel<Problem> kSimt{
    .group = fk::Group::simt, .tier = fk::Tier::kSimt, .plan = plan_tiles<fk::Group::simt, 256>};

constexpr const fk::Kernel<Problem>* kBestFirst[] = {&kTensorCores, &kSimt};
constexpr fk::KernelList<fk::Kernel<Problem>> kKernels{.operation = "gram", .kernels = kBestFirst};
