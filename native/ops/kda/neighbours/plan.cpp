// The host side of the convolution and the norm.
#include "ops/kda/kernels.h"
#include "ops/kda/neighbours/params.h"

namespace fatattn {
namespace {

constexpr int64_t kMostGridRows = 65535;

// One thread takes all of a sequence's tokens there.
bool is_conv_step(const ConvProblem& p) {
  return p.total_tokens <= p.batch * fk::max(p.drafts, 1) && p.taps == kMostTaps && p.state &&
         p.sequences() <= kMostGridRows && fits_step(p) &&
         p.has_state_stride == int32_t(p.has_state_stride) &&
         StepRows::can_hold({&p.x, &p.weight, &p.bias, &p.state, &p.out});
}

void plan_conv(const ConvProblem& problem, const Target&, Plan& plan) {
  if (is_conv_step(problem)) {
    return plan.add_main(
        {.group = Group::neighbours_simt,
         .variant = kConvStepVariant,
         .grid = {ceil_div(problem.channels(), kNeighbourThreads), int(problem.sequences())},
         .threads = kNeighbourThreads,
         .pdl = true});
  }
  const Type type = problem.x.layout.format;
  // A few tokens are over sooner with a channel to each thread.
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

void launch_conv(const ConvProblem& p, const Plan& plan, void*, gpu::Stream& stream) {
  if (plan.main().variant != kConvStepVariant) return stream.launch(plan.main(), &p);
  const ConvStepParams params{
      p.channels(), p.activation, p,     p.x,         p.weight,
      p.bias,       p.state,      p.out, p.has_state, int32_t(p.has_state_stride)};
  stream.launch(plan.main(), &params);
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
  constexpr const char* kNames[] = {"conv", "conv_fp16",  "conv_bf16",
                                    "norm", "norm_quads", "conv_step"};
  return kNames[variant];
}

}  // namespace

extern const Kernel<ConvProblem> kConvSimt{
    .group = Group::neighbours_simt,
    .tier = Tier::kSimt,
    .plan = plan_conv,
    .launch = launch_conv,
    .variant_name = neighbour_name,
};

extern const Kernel<NormProblem> kNormSimt{
    .group = Group::neighbours_simt,
    .tier = Tier::kSimt,
    .plan = plan_norm,
    .variant_name = neighbour_name,
};

}  // namespace fatattn
