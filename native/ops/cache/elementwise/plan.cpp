// The host side of the cache operations' kernels.
#include <algorithm>

#include "ops/cache/elementwise/params.h"
#include "ops/cache/kernels.h"

namespace fatattn {

namespace {

constexpr int kMostVec8Heads = 1 << 14;  // so that their blocks fit the height of a grid

template <class Problem, CacheVariant kVariant>
void plan_units(const Problem& problem, const Target& target, Plan& plan) {
  const int64_t most = int64_t{256} * target.device.multiprocessors;  // the kernel loops
  plan.add_main({.group = Group::cache_simt,
                 .variant = kVariant,
                 .grid = {fk::min(ceil_div(problem.units(), kCacheThreads), most)},
                 .threads = kCacheThreads,
                 .pdl = true});
}

// In kAppendFormats, or past its end.
int append_format(const RotaryPart& part) {
  const Type format = part.to.layout.format;
  const Type listed = element_bytes(format) == 2 && !is_block(format) ? Type::kNone : format;
  return int(std::ranges::find(kAppendFormats, listed) - kAppendFormats);
}

AppendParams append_params(const RotaryProblem& problem) {
  const auto& [q, k, v] = problem.parts;
  AppendParams params{problem,
                      Divisor(int32_t(fk::max<int64_t>(problem.page_size, 1))),
                      bit_width(ceil_div(fk::max(k.channels(), v.channels()), kVec8) - 1),
                      {}};
  for (int i = 0; i < 3; ++i) {
    params.first_blocks[i + 1] =
        params.first_blocks[i] +
        ceil_div(problem.parts[i].heads << params.lane_bits, kCacheThreads);
  }
  return params;
}

void plan_rotary(const RotaryProblem& problem, const Target&, Plan& plan) {
  const bool has_vec8s = suits_vec8s(problem);
  plan.add_main({.group = Group::cache_simt,
                 .variant = has_vec8s ? kAppendVariants + 2 * append_format(problem.parts[1]) +
                                            !problem.only_stores()
                                      : kRotaryVariant,
                 .grid = has_vec8s
                             ? fk::Grid{problem.tokens, int(append_params(problem).first_blocks[3])}
                             : fk::Grid{ceil_div(problem.rows(), kCacheThreads / kWarpSize)},
                 .threads = kCacheThreads,
                 .pdl = true});
}

void launch_rotary(const RotaryProblem& problem, const Plan& plan, void*, gpu::Stream& stream) {
  if (plan.main().variant == kRotaryVariant) return stream.launch(plan.main(), &problem);
  const AppendParams params = append_params(problem);
  stream.launch(plan.main(), &params);
}

std::string name(int variant) {
  constexpr const char* kNames[] = {"convert", "merge", "padding", "rotary", "packing"};
  const int append = variant - kAppendVariants;
  if (append < 0) return kNames[variant];
  const Type format = kAppendFormats[append / 2];
  return concat(append % 2 ? "rotary_vec8" : "append_vec8", format == Type::kNone ? "" : "_",
                format == Type::kNone ? "" : name_of(format));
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

bool suits_vec8s(const RotaryProblem& problem) {
  const auto suits = [](const Rows& rows) {
    return !rows || is_block(rows.layout.format) ||
           (rows.layout.has_aligned_vec8s() && rows.layout.channels % kVec8 == 0);
  };
  for (const RotaryPart& part : problem.parts) {
    if (!suits(part.from) || !suits(part.to) || !suits(part.norm)) return false;
    if (part.from.layout.channels > kVec8 * kWarpSize || part.heads > kMostVec8Heads) return false;
  }
  const auto& [q, k, v] = problem.parts;
  return suits(problem.cos) && suits(problem.sin) && k.channels() > 0 &&
         q.to.layout.format != Type::kF32 && append_format(k) == append_format(v) &&
         append_format(k) < std::ssize(kAppendFormats) &&
         std::max({problem.tokens, problem.slot_count, problem.page_size, problem.table_rows}) <
             1 << 30;
}

extern const Kernel<ConvertProblem> kConvertSimt =
    kernel_with<ConvertProblem, kConvertVariant>(kHasSlots | kHasDivisors);
extern const Kernel<MergeProblem> kMergeSimt =
    kernel_with<MergeProblem, kMergeVariant>(kHasResultLse);
extern const Kernel<PackingProblem> kPackingSimt = kernel_with<PackingProblem, kPackingVariant>(0);
extern const Kernel<PaddingProblem> kPaddingSimt =
    kernel_with<PaddingProblem, kPaddingVariant>(kHasResultLse);
extern const Kernel<RotaryProblem> kRotarySimt{.group = Group::cache_simt,
                                               .tier = Tier::kSimt,
                                               .plan = plan_rotary,
                                               .launch = launch_rotary,
                                               .variant_name = name};

}  // namespace fatattn
