// The host side of the SIMT prefill kernel, which takes every problem.
#include "fatkernels/runtime/error.h"
#include "ops/attention/common/kernel.h"
#include "ops/attention/common/split_plan.h"

namespace fatattn {
namespace {

const char* no_refusal(const AttentionProblem&, const Target&, const Pass&) { return nullptr; }

void configure_prefill_simt(const AttentionProblem& problem, const Target& target, Pass& pass) {
  KeySplit& split = pass.split;
  const int variant = problem.value_dim() <= kPrefillValueDims[0]   ? 0
                      : problem.value_dim() <= kPrefillValueDims[1] ? 1
                                                                    : 2;
  PrefillShape shape{};
  shape.value_blocks = ceil_div(problem.value_dim(), kPrefillValueDims[variant]);
  if (problem.cu_seqlens_q) {
    shape.row_blocks = problem.packed_queries * problem.group / kPrefillRows + problem.batch;
  } else {
    shape.row_blocks_per_request = ceil_div(problem.max_queries * problem.group, kPrefillRows);
    shape.row_blocks = problem.batch * shape.row_blocks_per_request;
  }
  const int64_t blocks = shape.row_blocks * problem.kv_heads * shape.value_blocks;
  if (!split_as_asked(problem, target, pass)) {
    split.min_tiles = Divisor(8);
    const int filling = int(2 * target.device.multiprocessors / blocks);
    split_into_pieces(problem, target, wished(pass.choice.splits, filling), split);
  }
  split.is_one_wave = blocks * split.parts.value() <= target.device.multiprocessors;
  pass.shape = shape;
  pass.launch = {Group::prefill_simt, variant, blocks * split.parts.value(), kPrefillThreads, 0};
}

std::string prefill_simt_name(int variant) { return concat("v", kPrefillValueDims[variant]); }

}  // namespace

const Candidate kPrefillSimt{Group::prefill_simt, Tier::kSimt, no_refusal, configure_prefill_simt,
                             prefill_simt_name};

}  // namespace fatattn
