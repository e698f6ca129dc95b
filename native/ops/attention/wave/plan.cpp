// The host side of the one-wave kernels: what they take, and how they are launched.
#include "ops/attention/common/l2_policy.h"
#include "ops/attention/common/latent.h"
#include "ops/attention/common/split_plan.h"
#include "ops/attention/kernels.h"
#include "ops/attention/wave/layout.h"

namespace fatattn {
namespace {

constexpr Features kFeatures =
    kHasCausal | kHasPackedQueries | kHasKeyLengths | kHasPages | kHasLse;

Rows second_array(const AttentionProblem& problem) {
  return problem.is_latent ? rope_of(problem.k, problem.k_rope) : problem.v;
}

bool has_narrow_strides(const Rows& rows) {
  return uint64_t(rows.outer_stride | rows.token_stride | rows.head_stride) <= UINT32_MAX;
}

bool is_plain(const Indices& indices, bool has_one_entry) {
  return !indices || (!indices.is_wide && (indices.stride == 4 || has_one_entry) &&
                      uint64_t(indices.row_stride) <= UINT32_MAX);
}

const char* array_refusal(const AttentionProblem& problem) {
  const Type type = problem.q.layout.format;
  if (element_bytes(type) != 2 || problem.k.layout.format != type ||
      problem.v.layout.format != type)
    return "it needs q and the cache all in fp16, or all in bf16";
  if (const char* refusal = problem.is_latent ? latent_refusal(problem) : vec8_refusal(problem))
    return refusal;
  if (!problem.is_latent && fk::max(problem.dim(), problem.value_dim()) > 256)
    return kHeadSizeRefusal;
  // A query may leave `out` out.
  if (problem.q.layout.alignment < 16 || (problem.out && problem.out.layout.alignment < 8))
    return "it needs aligned rows of q and out";
  if (problem.page_table && problem.page_size % kTileKeys) return kPageSizeRefusal;
  if (!is_plain(problem.kv_lens, problem.batch == 1) || !is_plain(problem.cu_seqlens_q, false) ||
      !is_plain(problem.page_table, problem.max_keys <= problem.page_size))
    return "it needs lengths and pages as contiguous int32";
  for (const Rows* rows : {&problem.q, &problem.k, &problem.v, &problem.q_rope, &problem.k_rope,
                           &problem.out, &problem.lse}) {
    if (!has_narrow_strides(*rows)) return "it needs strides from 0 to 2^32";
  }
  const Rows second = second_array(problem);
  if (!suits_tma(problem, problem.k) || !suits_tma(problem, second))
    return "TMA cannot read this cache";
  return problem.fits_32_bits() ? nullptr : kCounterRefusal;
}

const char* refusal(const Pass& pass, const TunedTarget& target) {
  const AttentionProblem& problem = pass.problem;
  if (target.sm != 90) return "it is for Hopper";
  if (problem.batch > kMostWaveRequests || problem.likely_queries > kMostDecodeRows ||
      pass.planned_queries != problem.likely_queries)
    return "it is for up to 32 tokens of up to 32 requests";
  if (target.options.batch_invariant || target.options.splits) return "it chooses its own splits";
  if (pass.overrides != Overrides{}) return "the tuning file has settings for another kernel";
  const bool is_few = problem.likely_queries * problem.group <= 16;
  if (!problem.is_latent && is_few) return "so few rows are quicker on mma.sync";
  if (!is_few && !target.allows(Tier::kWgmma)) return "beyond 16 rows, it stands in only for wgmma";
  if (!is_few && !has_even_queries(problem))
    return "it is for requests with as many tokens as one another";
  if (const char* refusal = array_refusal(problem)) return refusal;
  if (problem.scale <= 0) return "it needs a positive scale";
  const WaveLayout layout = quickest_wave(pass, target);
  if (!layout.variant) return "the call is too large for one wave of blocks";
  return layout.us < us_without_wave(pass, target) ? nullptr : "another kernel should be quicker";
}

WaveRows narrowed(const Rows& rows) {
  return {rows.data, uint32_t(rows.outer_stride), uint32_t(rows.token_stride),
          uint32_t(rows.head_stride), int32_t(2 * rows.layout.channels)};
}

void plan_wave(const Pass& pass, const TunedTarget& target, PassPlan& plan) {
  const AttentionProblem& problem = pass.problem;
  const WaveLayout& layout = plan.emplace<WaveLayout>() = quickest_wave(pass, target);
  const WaveVariant& variant = *layout.variant;
  plan.split.parts = Divisor(layout.ranges);
  plan.split.is_stream_k = true;
  const int loading = layout.stages_offset() + layout.stages * variant.stage_bytes();
  // Each part's slice of the cells is rounded up.
  const int merging =
      kWaveHeaderBytes + (layout.block_rows() * variant.row_cells() + layout.ranges) * 4 *
                             KeySplit::floats_per_record(kCellChannels);
  const bool is_bf16 = problem.q.layout.format == Type::kBf16;
  plan.add_main({.group = problem.is_latent ? Group::mla_mma_hopper : Group::decode_wgmma,
                 .variant = 2 * layout.index + is_bf16,
                 .grid = {layout.row_blocks * problem.kv_heads, layout.ranges},
                 .threads = variant.threads,
                 .shared_bytes = fk::max(loading, merging),
                 .pdl = true});
}

void launch_wave(const Pass& pass, const PassPlan& plan, void* workspace, gpu::Stream& stream) {
  const AttentionProblem& problem = pass.problem;
  const WaveLayout& layout = plan.get<WaveLayout>();
  WaveParams params{};
  params.planned_queries = int32_t(pass.planned_queries);
  params.block_rows = layout.block_rows();
  params.row_blocks = Divisor(layout.row_blocks);
  params.stages = layout.stages;
  params.stages_offset = layout.stages_offset();
  params.l2_policy = l2_policy(problem, layout.row_blocks);
  params.slot_bytes = layout.slot_bytes();
  params.sums_offset = layout.sums_offset();
  params.kv_lens = problem.kv_lens.data;
  params.cu_seqlens_q = problem.cu_seqlens_q.data;
  params.page_table = problem.page_table.data;
  params.table_stride = uint32_t(problem.page_table.row_stride);
  params.page_size = endless_page_size(problem);
  params.last_page = uint32_t((problem.page_table ? problem.pages : problem.batch) - 1);
  params.batch = int32_t(problem.batch);
  params.max_keys = int32_t(problem.max_keys);
  params.max_queries = int32_t(problem.max_queries);
  params.all_queries = int32_t(problem.cu_seqlens_q ? problem.packed_queries : problem.max_queries);
  params.window_left = int32_t(problem.window_left);
  params.window_right = int32_t(problem.window_right);
  params.group = Divisor(problem.group);
  const Rows cache[] = {problem.k, second_array(problem)};
  for (int i = 0; i < 2; ++i) {
    params.cache[i] = narrowed(cache[i]);
    params.maps[i] = map_cache(problem, cache[i], kTileKeys);
  }
  params.q = narrowed(problem.q);
  if (problem.is_latent) params.q_rope = narrowed(rope_of(problem.q, problem.q_rope));
  params.out = narrowed(problem.out);
  params.lse = narrowed(problem.lse);
  params.sinks = problem.sinks;
  params.scale = problem.scale;
  params.slots = reinterpret_cast<char*>(
      round_up(reinterpret_cast<uintptr_t>(workspace) + partials_offset(problem), kSlotAlignment));
  stream.launch(plan.main(), &params);
}

std::string type_name(int kernel) { return kernel % 2 ? "bf16" : "fp16"; }

std::string wgmma_name(int kernel) {
  return concat("d", kWaveVariants[kernel / 2].dim, "_", type_name(kernel));
}

}  // namespace

extern const AttentionKernel kDecodeWgmma{
    .group = Group::decode_wgmma,
    .tier = Tier::kWgmma,
    .features = kFeatures | kHasWindow | kHasSinks,
    .refusal = refusal,
    .plan = plan_wave,
    .launch = launch_wave,
    .variant_name = wgmma_name,
};

extern const AttentionKernel kMlaMmaHopper{
    .group = Group::mla_mma_hopper,
    .tier = Tier::kMma,
    .min_sm = 90,
    .features = kFeatures | kHasSplitRope,
    .refusal = refusal,
    .plan = plan_wave,
    .launch = launch_wave,
    .variant_name = type_name,
};

}  // namespace fatattn
