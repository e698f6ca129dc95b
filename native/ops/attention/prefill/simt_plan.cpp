// The host side of the SIMT prefill kernel, which takes every problem.
#include "ops/attention/common/split_plan.h"
#include "ops/attention/prefill/simt_params.h"

namespace fatattn {
namespace {

void plan_prefill_simt(const Pass& pass, const TunedTarget& target, PassPlan& plan) {
  const AttentionProblem& problem = pass.problem;
  KeySplit& split = plan.split;
  const int variant = problem.value_dim() <= kPrefillSimtValueDims[0]   ? 0
                      : problem.value_dim() <= kPrefillSimtValueDims[1] ? 1
                                                                        : 2;
  PrefillSimtConfig config{};
  config.value_blocks = ceil_div(problem.value_dim(), kPrefillSimtValueDims[variant]);
  if (problem.cu_seqlens_q) {
    config.row_blocks = problem.packed_queries * problem.group / kPrefillSimtRows + problem.batch;
  } else {
    config.row_blocks_per_request = ceil_div(problem.max_queries * problem.group, kPrefillSimtRows);
    config.row_blocks = problem.batch * config.row_blocks_per_request;
  }
  const int64_t blocks = config.row_blocks * problem.kv_heads * config.value_blocks;
  if (!split_as_asked(pass, target, split)) {
    split.min_tiles = Divisor(8);
    const int filling = int(2 * target.device.multiprocessors / blocks);
    plan_split_kv(problem, target, value_or(pass.overrides.splits, filling), split);
  }
  split.is_one_wave = blocks * split.parts.value() <= target.device.multiprocessors;
  plan.emplace<PrefillSimtConfig>() = config;
  plan.add_main({.group = Group::prefill_simt,
                 .variant = variant,
                 .grid = {blocks * split.parts.value()},
                 .threads = kPrefillSimtThreads,
                 .pdl = true});
}

void launch_prefill_simt(const Pass& pass, const PassPlan& plan, void* workspace,
                         gpu::Stream& stream) {
  const auto params = params_of(pass, plan, plan.get<PrefillSimtConfig>(), workspace);
  stream.launch(plan.main(), &params);
}

std::string prefill_simt_name(int variant) { return concat("v", kPrefillSimtValueDims[variant]); }

}  // namespace

extern const AttentionKernel kPrefillSimt{
    .group = Group::prefill_simt,
    .tier = Tier::kSimt,
    .features = kHasCausal | kHasWindow | kHasSoftcap | kHasSinks | kHasAlibi | kHasMask |
                kHasPackedQueries | kHasPackedKeys | kHasKeyLengths | kHasPages | kHasScales |
                kHasLse | kHasSplitRope,
    .plan = plan_prefill_simt,
    .launch = launch_prefill_simt,
    .variant_name = prefill_simt_name,
};

}  // namespace fatattn
