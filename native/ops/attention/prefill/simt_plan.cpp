// The host side of the SIMT prefill kernel, which takes every problem.
#include "fatkernels/runtime/error.h"
#include "ops/attention/common/kernel.h"
#include "ops/attention/common/split_plan.h"

namespace fatattn {
namespace {

const char* no_refusal(const AttentionProblem&, const Target&, const Pass&) { return nullptr; }

void configure_prefill_simt(const AttentionProblem& problem, const Target& target, Pass& pass) {
  KeySplit& split = pass.split;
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
  if (!split_as_asked(problem, target, pass)) {
    split.min_tiles = Divisor(8);
    const int filling = int(2 * target.device.multiprocessors / blocks);
    plan_split_kv(problem, target, value_or(pass.overrides.splits, filling), split);
  }
  split.is_one_wave = blocks * split.parts.value() <= target.device.multiprocessors;
  pass.config = config;
  pass.launch = {Group::prefill_simt, variant, blocks * split.parts.value(), kPrefillSimtThreads,
                 0};
}

std::string prefill_simt_name(int variant) { return concat("v", kPrefillSimtValueDims[variant]); }

}  // namespace

const Candidate kPrefillSimt{Group::prefill_simt, Tier::kSimt, no_refusal, configure_prefill_simt,
                             prefill_simt_name};

}  // namespace fatattn
