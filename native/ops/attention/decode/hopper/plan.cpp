// The host side of the Hopper decode kernel: what it takes, and how it is launched.
#include "ops/attention/common/constraints.h"
#include "ops/attention/common/l2_policy.h"
#include "ops/attention/common/split_plan.h"
#include "ops/attention/decode/hopper/early_fields.h"
#include "ops/attention/decode/hopper/layout.h"
#include "ops/attention/decode/tile_plan.h"
#include "ops/attention/kernels.h"

namespace fatattn {
namespace {

constexpr Features kFeatures = kHasCausal | kHasWindow | kHasSoftcap | kHasSinks | kHasAlibi |
                               kHasMask | kHasPackedQueries | kHasKeyLengths | kHasPages |
                               kHasScales | kHasLse;
constexpr int kMostStreams = 65535;  // the height of a grid
constexpr int kLeastPartBytes = 32 << 10;
constexpr int kMostPadding = 1 << 16;  // that stream-K adds to a request, in keys
constexpr float kEvenEnough = 1.03f;
constexpr float kLongCallUs = 10;  // beside which an early start saves little

// Of those with the smallest head size that fits, the one with the fewest rows that hold the
// call's, or else with the most. Negative if none takes these types.
int variant_for(const Pass& pass) {
  const AttentionProblem& problem = pass.problem;
  const int64_t rows = fk::min<int64_t>(problem.group * pass.planned_queries,
                                        value_or(pass.overrides.tile_rows, kMostDecodeRows));
  const Type k = problem.k.layout.format, v = problem.v.layout.format;
  const int dim = fk::max(problem.dim(), problem.value_dim());
  const int padded = dim <= 64 ? 64 : dim <= 128 ? 128 : 256;
  int found = -1;
  for (int index = 0; index < int(std::size(kHopperVariants)); ++index) {
    const DecodeVariant& variant = kHopperVariants[index];
    const bool takes_types = variant.specialized == Type::kNone
                                 ? is_block(k) && is_block(v)
                                 : k == variant.specialized && v == k;
    if (!takes_types || variant.dim != padded) continue;
    if (found < 0 || kHopperVariants[found].rows < rows) found = index;
  }
  return found;
}

const char* cache_refusal(const AttentionProblem& problem, const Rows& cache, const Rows& other,
                          int dim) {
  const RowLayout& layout = cache.layout;
  const auto fits = [](int64_t stride, int count) {
    return stride >= INT32_MIN / count && stride <= INT32_MAX / count;
  };
  if (!fits(cache.token_stride, kTileKeys) || (problem.page_table && !fits(cache.outer_stride, 1)))
    return kCounterRefusal;
  if (!is_block(layout.format)) {
    const bool is_whole = row_bytes(layout.format, layout.channels) % 16 == 0;
    return layout.alignment == 16 && is_whole ? nullptr : "it needs rows of whole 16-byte chunks";
  }
  if (layout.channels != dim) return "it needs blocks with a head size of 64, 128 or 256";
  const bool is_aligned = layout.alignment >= 4 && ends_with_chunk(cache, other) &&
                          (!problem.page_table || cache.outer_stride % 16 == 0);
  return is_aligned ? nullptr : "it needs 4-byte aligned blocks, in pages of whole 16-byte chunks";
}

// Whether some layout leaves no warp more keys than it may sum; see longest_sum.
bool fits_sums(const Pass& pass, const TunedTarget& target, const HopperShape& shape) {
  const AttentionProblem& problem = pass.problem;
  const bool is_known = !shape.may_be_uneven &&
                        kTileKeys * most_tiles(problem, pass.planned_queries) >= problem.max_keys;
  const int64_t parts =
      is_known ? target.device.multiprocessors / (problem.batch * shape.streams) : 1;
  return problem.max_keys <= fk::max<int64_t>(parts, 1) * kFewestHopperWarps *
                                 longest_sum(problem.q.layout.format == Type::kBf16);
}

const char* refusal(const Pass& pass, const TunedTarget& target) {
  const AttentionProblem& problem = pass.problem;
  if (target.sm != 90) return "it is for Hopper";
  if (!pass.is_short) return "it is for the few query tokens of a decode step";
  if (target.options.batch_invariant || target.options.splits) return "it chooses its own splits";
  if (fk::max(problem.dim(), problem.value_dim()) > 256) return kHeadSizeRefusal;
  const int index = variant_for(pass);
  if (index < 0) return "it needs k and v both in fp16, bf16, fp8 e4m3 or blocks";
  const DecodeVariant& variant = kHopperVariants[index];
  if (const char* found = cache_refusal(problem, problem.k, problem.v, variant.dim)) return found;
  if (const char* found = cache_refusal(problem, problem.v, problem.k, variant.dim)) return found;
  if (problem.page_table && problem.page_size % kTileKeys) return kPageSizeRefusal;
  if (problem.mask && (problem.mask.head_stride || !problem.mask.is_aligned()))
    return "it needs one mask for all heads, with contiguous and 16-byte aligned rows";
  AttentionProblem whole = problem;
  if (!problem.out) whole.out = problem.q;  // a query may leave it out
  bool holds = true;
  for_each_hopper_field(whole, variant.specialized,
                        [&](auto field, auto value) { holds &= field == value; });
  if (!holds)
    return "it needs int32 lengths, 16-byte aligned rows of q and out, and q in bf16 if k is";
  if (!problem.fits_32_bits() || problem.heads * pass.planned_queries > kMostStreams ||
      problem.batch * (problem.max_keys + kMostPadding) > INT32_MAX)
    return kCounterRefusal;
  if (!EarlyFields::can_hold({whole, {}, {}})) return "it needs strides from 0 to 2^32";
  return fits_sums(pass, target, {pass, index}) ? nullptr : "so many keys must be summed in runs";
}

struct HopperPlan {
  HopperConfig hopper;
  DecodeConfig decode;
};

void plan_split(const Pass& pass, const HopperTuning& tuning, const HopperShape& shape,
                const HopperLayout& layout, PassPlan& plan) {
  const AttentionProblem& problem = pass.problem;
  const int64_t tiles = fk::max<int64_t>(most_tiles(problem, pass.planned_queries), 1);
  const int fair_parts = int(fk::max<int64_t>(layout.ranges / problem.batch, 1));
  const float own_tiles = float(problem.batch * tiles) / float(layout.ranges);
  const float tiles_per_us = own_tiles / layout.streaming_us;
  KeySplit& split = plan.split;
  split.is_stream_k = !layout.parts || shape.may_be_uneven;
  split.is_one_wave = true;
  split.parts = Divisor(split.is_stream_k ? layout.ranges : layout.parts);
  split.fair_parts = Divisor(fair_parts);
  const int least = fk::max(layout.warps, kLeastPartBytes / shape.tile_bytes());
  split.min_tiles = Divisor(int(fk::clamp<int64_t>(tiles / fair_parts, 1, least)));
  split.segment_cost = int(ceilf(tiles_per_us * tuning.turnover_us));
  split.snap = split.segment_cost / 4;

  HopperConfig& hopper = plan.get<HopperPlan>().hopper;
  hopper.may_deal = layout.parts > 0;
  hopper.meeting = layout.meeting;
  plan.uses_mail = layout.meeting == Meeting::kMail;
  hopper.owners = Divisor(layout.owners());
  hopper.mailbox_bytes = 2 * shape.inbox_bytes(layout);
  hopper.longest_share = kEvenEnough / float(problem.batch);
  hopper.slack_keys = (tuning.stream_k_us + tuning.counter_us + tuning.task_us) * tiles_per_us *
                      float(fair_parts * kTileKeys);
}

// Blocks that start under the previous kernel go wherever there is room, and a multiprocessor that
// gets more than its share holds up the call. So those of a long call leave no room for another.
int least_shared_bytes(const TunedTarget& target, const HopperShape& shape,
                       const HopperLayout& layout) {
  if (layout.cluster() > 1 || layout.streaming_us < kLongCallUs) return 0;
  const int each = ceil_div(layout.ranges * shape.streams, target.device.multiprocessors);
  return round_up(target.shared_bytes_each(each + 1) + 1, 128);
}

void plan_hopper(const Pass& pass, const TunedTarget& target, PassPlan& plan) {
  const AttentionProblem& problem = pass.problem;
  const HopperLayout layout = quickest_layout(pass, target, variant_for(pass));
  const HopperShape shape(pass, layout.variant);
  auto& [hopper, config] = plan.emplace<HopperPlan>();
  plan_split(pass, target.tuning(kHopperTuning), shape, layout, plan);

  config.group = Divisor(problem.group);
  config.page_size = endless_page_size(problem);
  config.row_blocks = Divisor(shape.row_blocks);
  config.k = shape.k;
  config.v = shape.v;
  config.has_head_arrays = has_head_arrays(problem);
  config.stage_bytes = shape.stage_bytes();
  config.warp_bytes = shape.warp_bytes(layout.stages);
  config.queries_offset = layout.warps * config.warp_bytes;
  config.rows_offset = config.queries_offset + shape.query_bytes();
  if (layout.cluster() > 1) {
    hopper.inbox_offset = config.rows_offset;
    config.rows_offset += shape.inbox_bytes(layout);
  }
  hopper.all_queries = int32_t(problem.cu_seqlens_q ? problem.packed_queries : problem.max_queries);
  hopper.stages = layout.stages;
  hopper.l2_policy = l2_policy(problem, shape.row_blocks);
  hopper.last_page =
      problem.page_table ? config.page_size.ceil_quotient(int32_t(problem.max_keys)) - 1 : -1;
  hopper.hiding_word = problem.mask.hiding_word();
  const int parts = fk::max(layout.parts, 1);
  plan.add_main({.group = Group::decode_mma_hopper,
                 .variant = layout.variant,
                 .grid = {parts, shape.streams, layout.ranges / parts},
                 .threads = layout.warps * kWarpSize,
                 .shared_bytes = fk::max(config.queries_offset + shape.block_bytes(layout),
                                         least_shared_bytes(target, shape, layout)),
                 .cluster = layout.cluster(),
                 .pdl = true});
}

void launch_hopper(const Pass& pass, const PassPlan& plan, void* workspace, gpu::Stream& stream) {
  const HopperPlan& planned = plan.get<HopperPlan>();
  const DecodeParams decode = params_of(pass, plan, planned.decode, workspace);
  const PackedHopperParams params{planned.hopper, EarlyFields(decode), decode};
  stream.launch(plan.main(), &params);
}

std::string hopper_name(int variant) {
  const auto [dim, rows, threads, type, is_turings] = kHopperVariants[variant];
  return concat("d", dim, "_r", rows, "_", type == Type::kNone ? "blocks" : name_of(type));
}

}  // namespace

float hopper_decode_us(const Pass& pass, const TunedTarget& target) {
  if (refusal(pass, target)) return kInfinity;
  return quickest_layout(pass, target, variant_for(pass)).total_us;
}

float hopper_bytes_per_us(const TunedTarget& target) {
  return target.tuning(kHopperTuning).bytes_per_us;
}

extern const AttentionKernel kDecodeMmaHopper{
    .group = Group::decode_mma_hopper,
    .tier = Tier::kMma,
    .min_sm = 90,
    .features = kFeatures,
    .refusal = refusal,
    .plan = plan_hopper,
    .launch = launch_hopper,
    .variant_name = hopper_name,
};

}  // namespace fatattn
