// The host side of the tensor-core prefill kernels: what they take, and how they are launched.
#include <numeric>

#include "fatkernels/runtime/error.h"
#include "ops/attention/common/kernel.h"
#include "ops/attention/common/split_plan.h"

namespace fatattn {
namespace {

constexpr int kMostFreeParts = 64;

bool holds(const PrefillVariant& variant, const AttentionProblem& problem) {
  return problem.dim() <= variant.dim &&
         (problem.value_dim() <= variant.value_dim || variant.dim == kWideDim);
}

const char* shared_refusal(const AttentionProblem& problem, const Target& target, const Pass&) {
  if (has_f32_cache(problem)) return kF32CacheRefusal;
  if (problem.q_rope) return "it needs the rope channels joined to the others";
  if (const char* refusal = vec8_refusal(problem)) return refusal;
  const double rows = double(problem.max_queries) * problem.group;
  const double blocks =
      (problem.cu_seqlens_q ? rows / 64 + problem.batch : (rows / 64 + 1) * problem.batch) *
      problem.kv_heads;
  if (!problem.fits_32_bits() ||
      blocks * 3 * fk::max(target.options.splits, kMostFreeParts) >= 0x1p31 ||
      problem.mask.key_stride != int32_t(problem.mask.key_stride)) {
    return kCounterRefusal;
  }
  return nullptr;
}

// What the two tiers share: the items, their parts, and the kernels around the main one.
class PrefillPlanner {
 public:
  PrefillPlanner(const AttentionProblem& problem, const Target& target, Pass& pass,
                 const PrefillVariant& variant, int block_rows, int resident_blocks)
      : problem_(problem),
        tuning_(target.tuning.prefill),
        pass_(pass),
        plan_(pass.config.emplace<PrefillPlan>()),
        config_(plan_.config),
        rows_(pass.split.planned_queries * problem.group),
        blocks_per_request_(int32_t(ceil_div(rows_, block_rows))) {
    config_.group = Divisor(problem.group);
    config_.page_size = Divisor(int32_t(fk::max<int64_t>(problem.page_size, 1)));
    config_.block_rows = Divisor(block_rows);
    config_.tile_keys = Divisor(variant.keys);
    config_.value_blocks = Divisor(ceil_div(problem.value_dim(), variant.value_dim));
    config_.value_block_channels = variant.value_dim;
    config_.copies_queries =
        problem.q.layout.format == working_type(problem) && problem.q.layout.has_aligned_vec8s();
    config_.pads_keys =
        problem.dim() <
        (variant.dim == kWideDim ? round_up(problem.dim(), kSlabChannels) : variant.dim);
    number_rows(resident_blocks);
    cut_keys(target, resident_blocks);
    if (problem.mask) summarize_mask(target);
  }

  PrefillPlan& plan() { return plan_; }

 private:
  void number_rows(int resident_blocks) {
    row_blocks_ = problem_.batch * blocks_per_request_;
    config_.row_blocks_per_request = blocks_per_request_;
    const int64_t packed =
        problem_.packed_queries * problem_.group / config_.block_rows.value() + problem_.batch;
    const bool may_be_overlong = pass_.split.max_queries > pass_.split.planned_queries;
    if (problem_.cu_seqlens_q && (packed < row_blocks_ || may_be_overlong)) {
      row_blocks_ = packed;
      config_.row_blocks_per_request = 0;
    }
    // A section must also be long enough to end on short items.
    const int64_t streams =
        problem_.kv_heads * (config_.row_blocks_per_request ? problem_.batch : 1);
    const int64_t stream_bytes =
        problem_.likely_keys * (row_bytes(problem_.k.layout.format, problem_.dim()) +
                                row_bytes(problem_.v.layout.format, problem_.value_dim()));
    const int64_t most =
        fk::max<int64_t>((int64_t{tuning_.cached_megabytes} << 20) / (stream_bytes + 1),
                         ceil_div(2 * resident_blocks, blocks_per_request_));
    config_.section_streams = int32_t(ceil_div(streams, ceil_div(streams, most)));
  }

  // The count of parts that should finish soonest, in units of one tile's time.
  int best_parts(int resident_blocks, int64_t most) const {
    const int64_t tokens =
        problem_.cu_seqlens_q ? problem_.packed_queries : problem_.batch * problem_.max_queries;
    const int64_t items = ceil_div(tokens, pass_.split.planned_queries) * blocks_per_request_ *
                          problem_.kv_heads * config_.value_blocks.value();
    const double keys = double(most_tiles(problem_, pass_.split.planned_queries)) * kTileKeys;
    const auto cost = [&](int parts) {
      return double(ceil_div(items * parts, resident_blocks)) * (keys / parts + tuning_.item_keys) +
             (parts > 1 ? tuning_.combine_keys + parts * tuning_.combine_keys / 32 : 0);
    };
    int best = 1;
    for (int parts = 2; parts <= fk::min<double>(most, keys / tuning_.min_part_keys) &&
                        items < 2 * resident_blocks;
         ++parts) {
      if (cost(parts) < 0.95 * cost(best)) best = parts;
    }
    return best;
  }

  void cut_keys(const Target& target, int resident_blocks) {
    KeySplit& split = pass_.split;
    int64_t slot_queries = problem_.batch * split.planned_queries;
    config_.record_queries = int32_t(split.planned_queries);
    if (problem_.cu_seqlens_q && problem_.packed_queries < slot_queries) {
      slot_queries = problem_.packed_queries;
      config_.record_queries = 0;
    }
    split.slot_floats = slot_queries * problem_.heads * split.record_floats;
    if (!split_as_asked(problem_, target, pass_)) {
      const int64_t fitting = partial_bytes(problem_, target) / (split.slot_floats * sizeof(float));
      split.min_tiles = Divisor(tuning_.min_part_keys / kTileKeys);
      const int most = int(fk::clamp<int64_t>(fitting, 1, kMostFreeParts));
      split.parts = Divisor(
          fk::min(value_or(pass_.overrides.splits, best_parts(resident_blocks, most)), most));
    }
    const int64_t blocks = row_blocks_ * problem_.kv_heads;
    config_.items = int32_t(blocks * split.parts.value() * config_.value_blocks.value());
    config_.combine_slices = int32_t(ceil_div(fk::min<int64_t>(rows_, config_.block_rows.value()),
                                              kAuxiliaryThreads / kWarpSize));
    if (split.parts.value() == 1) return;
    plan_.combine = {Group::prefill_aids, kCombineParts, blocks * config_.combine_slices,
                     kAuxiliaryThreads, 0};
  }

  static int64_t cell_count(bool varies, int64_t covered, int64_t most, int64_t size) {
    if (!varies && covered == most) return 1;
    return fk::min(ceil_div(covered, size) + 1, ceil_div(most, size));
  }

  // Cells grow wider until they fit. With too many rows for that, every tile reads the mask.
  void summarize_mask(const Target& target) {
    const Mask& mask = problem_.mask;
    MaskSummary summary{
        nullptr,
        mask.request_stride ? int32_t(problem_.batch) : 1,
        mask.head_stride ? problem_.kv_heads : 1,
        int32_t(cell_count(mask.query_stride, mask.queries * problem_.group,
                           problem_.max_queries * problem_.group, config_.block_rows.value())),
        0,
        0};
    const double lines = double(summary.requests) * summary.heads * summary.row_blocks;
    if (lines > kMaskSummaryBytes) return;
    const auto columns = [&] {
      return cell_count(true, mask.keys, problem_.max_keys,
                        int64_t{config_.tile_keys.value()} << summary.tile_bits);
    };
    while (lines * double(columns()) > kMaskSummaryBytes) ++summary.tile_bits;
    summary.columns = int32_t(columns());
    config_.summary = summary;
    plan_.summarize = {Group::prefill_aids, kSummarizeMask,
                       fk::min(summary.size(), 64 * target.device.multiprocessors),
                       kAuxiliaryThreads, 0};
  }

  const AttentionProblem& problem_;
  const PrefillTuning& tuning_;
  Pass& pass_;
  PrefillPlan& plan_;
  PrefillConfig& config_;
  const int64_t rows_;  // of one request and KV head
  const int32_t blocks_per_request_;
  int64_t row_blocks_;
};

std::string variant_name(const PrefillVariant& variant, int is_bf16) {
  return concat("d", variant.dim, "_r", variant.unit_rows * fk::max(variant.warpgroups, 1), "_n",
                variant.keys, is_bf16 ? "_bf16" : "_fp16");
}

// Of two variants for the same head sizes, takes the second if the first would leave rows or
// multiprocessors idle. They give the same bits.
bool is_small(const AttentionProblem& problem, const Target& target, const Pass& pass,
              int block_rows) {
  if (pass.overrides.tile_rows) return pass.overrides.tile_rows < block_rows;
  const int64_t rows = pass.split.planned_queries * problem.group;
  const int64_t all_rows =
      (problem.cu_seqlens_q ? problem.packed_queries : problem.batch * problem.max_queries) *
      problem.heads;
  const int64_t whole_keys =
      2 * target.tuning.prefill.min_part_keys + target.tuning.prefill.combine_keys;
  return rows <= block_rows * 2 / 3 ||
         (all_rows < int64_t{block_rows} * target.device.multiprocessors &&
          problem.likely_keys < whole_keys);
}

// ---- mma ----

int mma_shared_bytes(const AttentionProblem& problem, const PrefillVariant& variant, int warps) {
  const int dim = variant.dim == kWideDim ? round_up(problem.dim(), kSlabChannels) : variant.dim;
  return kPrefillMmaHeaderBytes + 2 * variant.keys * (dim + variant.value_dim) +
         warps * variant.unit_rows * (2 * dim + 4);
}

// The first that holds the problem and fits the card, or null.
const PrefillVariant* mma_variant(const AttentionProblem& problem, const Target& target) {
  for (const PrefillVariant& variant : kPrefillMmaVariants) {
    if (holds(variant, problem) &&
        mma_shared_bytes(problem, variant, kFewestPrefillWarps) <= target.shared_bytes_per_block) {
      return &variant;
    }
  }
  return nullptr;
}

const char* mma_refusal(const AttentionProblem& problem, const Target& target, const Pass& pass) {
  if (const char* refusal = shared_refusal(problem, target, pass)) return refusal;
  return mma_variant(problem, target) ? nullptr : kSharedMemoryRefusal;
}

void configure_mma(const AttentionProblem& problem, const Target& target, Pass& pass) {
  const PrefillVariant* found = mma_variant(problem, target);
  if (found->dim <= 128 && is_small(problem, target, pass, kFewestPrefillWarps * found->unit_rows))
    ++found;
  const PrefillVariant& variant = *found;
  const int index = int(found - kPrefillMmaVariants);
  const int64_t useful = ceil_div(pass.split.planned_queries * problem.group, variant.unit_rows);
  const int most = fk::clamp(value_or(pass.overrides.warps, target.tuning.prefill.mma_warps[index]),
                             kFewestPrefillWarps, kMostPrefillWarps);
  int warps = int(fk::clamp<int64_t>(useful, kFewestPrefillWarps, most));
  while (mma_shared_bytes(problem, variant, warps) > target.shared_bytes_per_block) --warps;
  const int bytes = mma_shared_bytes(problem, variant, warps);
  const int blocks =
      fk::clamp(target.shared_bytes_per_multiprocessor / (bytes + kReservedSharedBytes), 1,
                kMostPrefillWarps / warps);
  PrefillPlanner planner(problem, target, pass, variant, warps * variant.unit_rows,
                         blocks * target.device.multiprocessors);
  pass.launch = {Group::prefill_mma, 2 * index + (working_type(problem) == Type::kBf16),
                 planner.plan().config.items, warps * kWarpSize, bytes};
}

std::string mma_name(int variant) {
  return variant_name(kPrefillMmaVariants[variant / 2], variant % 2);
}

// ---- wgmma ----

const char* wgmma_refusal(const AttentionProblem& problem, const Target& target, const Pass& pass) {
  if (const char* refusal = shared_refusal(problem, target, pass)) return refusal;
  return fk::max(problem.dim(), problem.value_dim()) > 256 ? kHeadSizeRefusal : nullptr;
}

void configure_wgmma(const AttentionProblem& problem, const Target& target, Pass& pass) {
  int index = 0;
  while (!holds(kPrefillWgmmaVariants[index], problem)) ++index;
  const int box_keys = int(std::gcd(problem.page_size, kPrefillWgmmaVariants[index].keys));
  const bool uses_tma =
      box_keys % 8 == 0 && suits_tma(problem, problem.k) && suits_tma(problem, problem.v);
  if (index == 0 &&
      (!uses_tma || is_small(problem, target, pass, 3 * kPrefillWgmmaVariants[0].unit_rows)))
    ++index;
  const PrefillVariant& variant = kPrefillWgmmaVariants[index];
  const int rows = variant.warpgroups * variant.unit_rows,
            multiprocessors = target.device.multiprocessors;
  PrefillPlan& plan = PrefillPlanner(problem, target, pass, variant, rows, multiprocessors).plan();
  PrefillConfig& config = plan.config;
  config.box_keys = box_keys;
  config.keys_end_with_array = !problem.page_table && !problem.kv_lens && !problem.cu_seqlens_k;
  config.hands_over_rows = uses_tma && variant.query_stages == 2 && !config.pads_keys &&
                           config.items > multiprocessors && pass.split.parts.value() == 1 &&
                           problem.out.layout.format != Type::kF32 &&
                           problem.out.layout.alignment == 16;
  plan.deals_items = config.items > multiprocessors && config.items < 1 << kCounterBits;
  pass.launch = {uses_tma ? Group::prefill_wgmma : Group::prefill_wgmma_gather,
                 2 * index + (working_type(problem) == Type::kBf16),
                 fk::min(config.items, multiprocessors), (1 + variant.warpgroups) * 4 * kWarpSize,
                 kPrefillWgmmaHeaderBytes +
                     2 * (variant.query_stages * rows * variant.dim +
                          variant.stages * variant.keys * (variant.dim + variant.value_dim))};
}

std::string wgmma_name(int variant) {
  return variant_name(kPrefillWgmmaVariants[variant / 2], variant % 2);
}

}  // namespace

const Candidate kPrefillWgmma{Group::prefill_wgmma, Tier::kWgmma, wgmma_refusal, configure_wgmma,
                              wgmma_name};
const Candidate kPrefillMma{Group::prefill_mma, Tier::kMma, mma_refusal, configure_mma, mma_name};

}  // namespace fatattn
