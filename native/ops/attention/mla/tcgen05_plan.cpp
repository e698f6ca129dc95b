// The host side of CUTLASS's MLA kernel: what it takes, and in which terms.
#include "ops/attention/common/constraints.h"
#include "ops/attention/common/latent.h"
#include "ops/attention/common/split_plan.h"
#include "ops/attention/mla/tcgen05_params.h"

namespace fatattn {
namespace {

static_assert(Tcgen05Config::kWordsPerRequest == kTableWordsPerRequest &&
              kTcgen05Keys == kTableKeys);

// TMA wants a stride even for an axis of one. Any other that is not positive stays so.
Tcgen05Array array_of(const Rows& rows, int64_t row_stride, int64_t row_count,
                      int64_t outer_count) {
  const int64_t row = row_count == 1 ? kLatentDim + kRopeDim : row_stride / 2;
  return {rows.data, row, outer_count == 1 ? row * row_count : rows.outer_stride / 2};
}

Tcgen05Config config_of(const AttentionProblem& problem, const TunedTarget& target) {
  const auto queries = [&](const Rows& q) {
    return array_of(q, q.head_stride, problem.heads, problem.batch);
  };
  const auto keys = [&](const Rows& k) {
    return problem.page_table ? array_of(k, k.token_stride, problem.page_size, problem.pages)
                              : array_of(k, k.token_stride, problem.max_keys, problem.batch);
  };
  Tcgen05Config config{};
  config.q = queries(problem.q);
  config.q_rope = queries(rope_of(problem.q, problem.q_rope));
  config.cache = keys(problem.k);
  config.k_rope = keys(rope_of(problem.k, problem.k_rope));
  config.table_width = int32_t(padded_table_width(problem));
  config.multiprocessors = target.device.multiprocessors;
  return config;
}

// A query may leave them out.
bool has_contiguous_results(const AttentionProblem& problem) {
  const auto is_dense = [&](const Rows& rows, int64_t head_bytes) {
    return rows.head_stride == head_bytes &&
           (problem.batch == 1 || rows.outer_stride == head_bytes * kTcgen05Heads);
  };
  return (!problem.out ||
          (problem.out.layout.alignment == 16 && is_dense(problem.out, 2 * kLatentDim))) &&
         (!problem.lse.data || is_dense(problem.lse, 4));
}

const char* refusal(const Pass& pass, const TunedTarget& target) {
  const AttentionProblem& problem = pass.problem;
  if (const char* reason = latent_refusal(problem)) return reason;
  if (problem.q.layout.format != problem.k.layout.format)
    return "it needs q and the cache both fp16 or both bf16";
  if (problem.heads != kTcgen05Heads || problem.max_queries != 1 || problem.cu_seqlens_q) {
    return "it needs 128 heads, and a q of one token per request that is not packed";
  }
  if (problem.max_keys == 0 || (problem.page_table && kTcgen05Keys % problem.page_size)) {
    return "it needs an unpaged cache, or pages whose size is a power of two up to 128";
  }
  if (problem.scale <= 0) return "it needs a positive scale";
  if (target.options.splits > kMostTcgen05Splits) return "it takes up to 256 splits";
  // CUTLASS indexes its partial results in 32 bits, and gives each request a row of the grid.
  const double partials = double(problem.batch) *
                          fk::max(target.options.splits, target.options.batch_invariant ? 8 : 1);
  if (!problem.fits_32_bits() || partials >= 0x1p15 ||
      double(problem.batch) * double(padded_table_width(problem)) >= 0x1p31) {
    return kCounterRefusal;
  }
  const Tcgen05Config config = config_of(problem, target);
  for (const Tcgen05Array& array : {config.q, config.q_rope, config.cache, config.k_rope}) {
    if (fk::min(array.row_stride, array.outer_stride) <= 0 ||
        fk::max(array.row_stride, array.outer_stride) >> 39) {
      return "it needs strides that are positive and under 2^40 bytes";
    }
  }
  return has_contiguous_results(problem) ? nullptr : "it needs out and lse to be contiguous";
}

// A cluster of two blocks takes one split of one request. No block goes on to a second, which is
// the other half of the deadlock.
void plan_tcgen05(const Pass& pass, const TunedTarget& target, PassPlan& plan) {
  const AttentionProblem& problem = pass.problem;
  KeySplit& split = plan.split;
  if (!split_as_asked(pass, target, split)) {
    split.min_tiles = Divisor(kTcgen05Keys / kTileKeys);
    plan_split_kv(problem, target, target.device.multiprocessors / 2 / problem.batch, split);
  }
  plan.emplace<Tcgen05State>() = {config_of(problem, target), tables_offset(problem, target)};
  const bool gathers = problem.page_table && problem.page_size < kTcgen05Keys;
  // Their launchers work out the grids again.
  plan.add({.group = Group::mla_tcgen05_aids,
            .variant = kPrepareRequests,
            .grid = {problem.batch},
            .threads = kTcgen05Heads});
  plan.add_main({.group = gathers ? Group::mla_tcgen05_gather : Group::mla_tcgen05,
                 .variant = problem.q.layout.format == Type::kBf16,
                 .grid = {2 * problem.batch * split.parts.value()},
                 .threads = 256,
                 .cluster = 2});
  if (split.parts.value() == 1) return;
  plan.add({.group = Group::mla_tcgen05_aids,
            .variant = kReduceSplits,
            .grid = {problem.batch * kTcgen05Heads},
            .threads = 128});
}

void launch_tcgen05(const Pass& pass, const PassPlan& plan, void* workspace, gpu::Stream& stream) {
  const Tcgen05State& state = plan.get<Tcgen05State>();
  Tcgen05Params params = params_of(pass, plan, state.config, workspace);
  params.config.place(static_cast<char*>(workspace) + state.tables_offset, pass.problem.batch);
  for (const Launch& launch : plan.launches()) stream.launch_by_host(launch, &params);
}

std::string name(int variant) { return variant ? "bf16" : "fp16"; }

}  // namespace

extern const AttentionKernel kMlaTcgen05{
    .group = Group::mla_tcgen05,
    .tier = Tier::kTcgen05,
    .features = kHasCausal | kHasKeyLengths | kHasPages | kHasLse | kHasSplitRope,
    .refusal = refusal,
    .plan = plan_tcgen05,
    .launch = launch_tcgen05,
    .variant_name = name,
};

}  // namespace fatattn
