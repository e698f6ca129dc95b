// The host side of the convolution and the norm.
#include "ops/kda/kernels.h"
#include "ops/kda/neighbours/params.h"

namespace fatattn {
namespace {

constexpr int64_t kMostGridRows = 65535;

void plan_conv(const ConvProblem& problem, const Target&, Plan& plan) {
  const Type type = problem.x.layout.format;
  // A step is over sooner with a channel to each thread.
  const bool is_wide = problem.total_tokens > 4 * problem.batch && type != Type::kF32 &&
                       has_aligned_quads(problem.x) && has_aligned_quads(problem.out);
  plan.add_main({.group = Group::neighbours_simt,
                 .variant = !is_wide             ? kConvVariant
                            : type == Type::kF16 ? kConvF16Variant
                                                 : kConvBf16Variant,
                 .grid = {ceil_div(problem.channels(), kNeighbourThreads * (is_wide ? 4 : 1)),
                          int(fk::min(problem.tasks(), kMostGridRows))},
                 .threads = kNeighbourThreads,
                 .pdl = true});
}

void plan_norm(const NormProblem& problem, const Target&, Plan& plan) {
  const bool has_quads = problem.channels() <= 256 && problem.rows() < INT32_MAX &&
                         has_aligned_quads(problem.x) && has_aligned_quads(problem.gate) &&
                         has_aligned_quads(problem.weight) && has_aligned_quads(problem.out);
  plan.add_main({.group = Group::neighbours_simt,
                 .variant = has_quads ? kQuadNormVariant : kNormVariant,
                 .grid = {ceil_div(problem.rows(), kNeighbourThreads / kWarpSize)},
                 .threads = kNeighbourThreads,
                 .pdl = true});
}

std::string neighbour_name(int variant) {
  constexpr const char* kNames[] = {"conv", "conv_fp16", "conv_bf16", "norm", "norm_quads"};
  return kNames[variant];
}

}  // namespace

extern const Kernel<ConvProblem> kConvSimt{
    .group = Group::neighbours_simt,
    .tier = Tier::kSimt,
    .plan = plan_conv,
    .variant_name = neighbour_name,
};

extern const Kernel<NormProblem> kNormSimt{
    .group = Group::neighbours_simt,
    .tier = Tier::kSimt,
    .plan = plan_norm,
    .variant_name = neighbour_name,
};

}  // namespace fatattn
