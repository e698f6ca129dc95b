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

bool suits_vec8s(const RotaryProblem& problem) {
  const auto suits = [](const Rows& rows) {
    return !rows || is_block(rows.layout.format) ||
           (rows.layout.has_aligned_vec8s() && rows.layout.channels % kVec8 == 0);
  };
  for (const RotaryPart& part : problem.parts)
    if (!suits(part.from) || !suits(part.to) || !suits(part.norm)) return false;
  return suits(problem.cos) && suits(problem.sin) && 1 << problem.lane_bits() <= kWarpSize;
}

void plan_rotary(const RotaryProblem& problem, const Target&, Plan& plan) {
  const bool has_vec8s = suits_vec8s(problem);
  const int lanes = has_vec8s ? 1 << problem.lane_bits() : kWarpSize;
  plan.add_main({.group = Group::cache_simt,
                 .variant = has_vec8s ? kRotaryVec8Variant : kRotaryVariant,
                 .grid = {ceil_div(problem.rows(), kCacheThreads / lanes)},
                 .threads = kCacheThreads,
                 .pdl = true});
}

std::string name(int variant) {
  constexpr const char* kNames[] = {"convert", "merge",       "padding",
                                    "rotary",  "rotary_vec8", "packing"};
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
extern const Kernel<PackingProblem> kPackingSimt = kernel_with<PackingProblem, kPackingVariant>(0);
extern const Kernel<PaddingProblem> kPaddingSimt =
    kernel_with<PaddingProblem, kPaddingVariant>(kHasResultLse);
extern const Kernel<RotaryProblem> kRotarySimt{
    .group = Group::cache_simt, .tier = Tier::kSimt, .plan = plan_rotary, .variant_name = name};

}  // namespace fatattn
