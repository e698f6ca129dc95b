// The host side of the kernel that gives each thread a unit of work.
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

template <class Problem>
void launch_units(const Problem& problem, const Plan& plan, void*, gpu::Stream& stream) {
  stream.launch(plan.main(), &problem);
}

std::string name(int variant) {
  constexpr const char* kNames[] = {"convert", "merge", "padding"};
  return kNames[variant];
}

template <class Problem, CacheVariant kVariant>
constexpr Kernel<Problem> kernel_with(Features features) {
  return {.group = Group::cache_simt,
          .tier = Tier::kSimt,
          .features = features,
          .plan = plan_units<Problem, kVariant>,
          .launch = launch_units<Problem>,
          .variant_name = name};
}

}  // namespace

extern const Kernel<ConvertProblem> kConvertSimt =
    kernel_with<ConvertProblem, kConvertVariant>(kHasSlots | kHasDivisors);
extern const Kernel<MergeProblem> kMergeSimt =
    kernel_with<MergeProblem, kMergeVariant>(kHasResultLse);
extern const Kernel<PaddingProblem> kPaddingSimt =
    kernel_with<PaddingProblem, kPaddingVariant>(kHasResultLse);

}  // namespace fatattn
