// The host side of the cache operations' kernels.
#include "ops/cache/elementwise/params.h"
#include "ops/cache/kernels.h"

namespace fatattn {

namespace {

template <class Problem, CacheVariant kVariant>
void plan_units(const Problem& problem, const Target& target, Plan& plan) {
  const int64_t most = int64_t{256} * target.device.multiprocessors;  // the kernel loops
  plan.add_main({.group = Group::cache_simt,
                 .variant = kVariant,
                 .grid = {fk::min(ceil_div(problem.units(), kCacheThreads), most)},
                 .threads = kCacheThreads,
                 .pdl = true});
}

void plan_rotary(const RotaryProblem& problem, const Target&, Plan& plan) {
  plan.add_main({.group = Group::cache_simt,
                 .variant = kRotaryVariant,
                 .grid = {ceil_div(problem.rows(), kCacheThreads / kWarpSize)},
                 .threads = kCacheThreads,
                 .pdl = true});
}

std::string name(int variant) {
  constexpr const char* kNames[] = {"convert", "merge", "padding", "rotary"};
  return kNames[variant];
}

template <class Problem, CacheVariant kVariant>
constexpr Kernel<Problem> kernel_with(Features features) {
  return {.group = Group::cache_simt,
          .tier = Tier::kSimt,
          .features = features,
          .plan = plan_units<Problem, kVariant>,
          .variant_name = name};
}

}  // namespace

extern const Kernel<ConvertProblem> kConvertSimt =
    kernel_with<ConvertProblem, kConvertVariant>(kHasSlots | kHasDivisors);
extern const Kernel<MergeProblem> kMergeSimt =
    kernel_with<MergeProblem, kMergeVariant>(kHasResultLse);
extern const Kernel<PaddingProblem> kPaddingSimt =
    kernel_with<PaddingProblem, kPaddingVariant>(kHasResultLse);
extern const Kernel<RotaryProblem> kRotarySimt{
    .group = Group::cache_simt, .tier = Tier::kSimt, .plan = plan_rotary, .variant_name = name};

}  // namespace fatattn
