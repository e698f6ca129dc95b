// The host side of the tensor-core prefill kernels: what they take, and how they are launched.
#include <numeric>

#include "fatkernels/runtime/error.h"
#include "ops/attention/common/kernel.h"
#include "ops/attention/common/split_plan.h"

namespace fatattn {
namespace {

constexpr int kMostFreeParts = 64;

bool holds(const TiledVariant& variant, const AttentionProblem& problem) {
  return problem.dim() <= variant.dim &&
         (problem.value_dim() <= variant.value_dim || variant.dim == kWideDim);
}

const char* tiled_refusal(const AttentionProblem& problem, const Target& target, const Pass&) {
  if (has_f32_cache(problem)) return kF32CacheRefusal;
  if (problem.q_rope) return "it needs the rope channels joined to the others";
  if (const char* refusal = octet_refusal(problem)) return refusal;
  const double rows = double(problem.max_queries) * problem.group;
  const double blocks =
      (problem.cu_seqlens_q ? rows / 64 + problem.batch : (rows / 64 + 1) * problem.batch) *
      problem.kv_heads;
  if (!problem.fits_32_bits() ||
      blocks * 3 * larger(target.options.splits, kMostFreeParts) >= 0x1p31 ||
      problem.mask.key_stride != int32_t(problem.mask.key_stride)) {
    return kCounterRefusal;
  }
  return nullptr;
}

// What the two tiers share: the items, their parts, and the kernels around the main one.
class TiledPlanner {
 public:
  TiledPlanner(const AttentionProblem& problem, const Target& target, Pass& pass,
               const TiledVariant& variant, int block_rows, int resident_blocks)
      : problem_(problem),
        tuning_(target.tuning.prefill),
        pass_(pass),
        plan_(pass.shape.emplace<TiledPlan>()),
        shape_(plan_.shape),
        rows_(pass.split.planned_queries * problem.group),
        blocks_per_request_(int32_t(ceil_div(rows_, block_rows))) {
    shape_.group = Divisor(problem.group);
    shape_.page_size = Divisor(int32_t(larger<int64_t>(problem.page_size, 1)));
    shape_.block_rows = Divisor(block_rows);
    shape_.tile_keys = Divisor(variant.keys);
    shape_.value_blocks = Divisor(ceil_div(problem.value_dim(), variant.value_dim));
    shape_.value_block_channels = variant.value_dim;
    shape_.copies_queries =
        problem.q.layout.format == working_type(problem) && problem.q.layout.has_aligned_octets();
    shape_.pads_keys =
        problem.dim() <
        (variant.dim == kWideDim ? round_up(problem.dim(), kSlabChannels) : variant.dim);
    number_rows(resident_blocks);
    cut_keys(target, resident_blocks);
    if (problem.mask) summarize_mask(target);
  }

  TiledPlan& plan() { return plan_; }

 private:
  void number_rows(int resident_blocks) {
    row_blocks_ = problem_.batch * blocks_per_request_;
    shape_.row_blocks_per_request = blocks_per_request_;
    const int64_t packed =
        problem_.packed_queries * problem_.group / shape_.block_rows.value() + problem_.batch;
    const bool may_be_overlong = pass_.split.max_queries > pass_.split.planned_queries;
    if (problem_.cu_seqlens_q && (packed < row_blocks_ || may_be_overlong)) {
      row_blocks_ = packed;
      shape_.row_blocks_per_request = 0;
    }
    // A section must also be long enough to end on short items.
    const int64_t streams =
        problem_.kv_heads * (shape_.row_blocks_per_request ? problem_.batch : 1);
    const int64_t stream_bytes =
        problem_.likely_keys * (row_bytes(problem_.k.layout.format, problem_.dim()) +
                                row_bytes(problem_.v.layout.format, problem_.value_dim()));
    const int64_t most =
        larger<int64_t>((int64_t{tuning_.cached_megabytes} << 20) / (stream_bytes + 1),
                        ceil_div(2 * resident_blocks, blocks_per_request_));
    shape_.section_streams = int32_t(ceil_div(streams, ceil_div(streams, most)));
  }

  // The count of parts that should finish soonest, in units of one tile's time.
  int best_parts(int resident_blocks, int64_t most) const {
    const int64_t tokens =
        problem_.cu_seqlens_q ? problem_.packed_queries : problem_.batch * problem_.max_queries;
    const int64_t items = ceil_div(tokens, pass_.split.planned_queries) * blocks_per_request_ *
                          problem_.kv_heads * shape_.value_blocks.value();
    const double keys = double(most_tiles(problem_, pass_.split.planned_queries)) * kTileKeys;
    const auto cost = [&](int parts) {
      return double(ceil_div(items * parts, resident_blocks)) * (keys / parts + tuning_.item_keys) +
             (parts > 1 ? tuning_.join_keys + parts * tuning_.join_keys / 32 : 0);
    };
    int best = 1;
    for (int parts = 2; parts <= smaller<double>(most, keys / tuning_.min_part_keys) &&
                        items < 2 * resident_blocks;
         ++parts) {
      if (cost(parts) < 0.95 * cost(best)) best = parts;
    }
    return best;
  }

  void cut_keys(const Target& target, int resident_blocks) {
    KeySplit& split = pass_.split;
    int64_t slot_queries = problem_.batch * split.planned_queries;
    shape_.record_queries = int32_t(split.planned_queries);
    if (problem_.cu_seqlens_q && problem_.packed_queries < slot_queries) {
      slot_queries = problem_.packed_queries;
      shape_.record_queries = 0;
    }
    split.slot_floats = slot_queries * problem_.heads * split.record_floats;
    if (!split_as_asked(problem_, target, pass_)) {
      const int64_t fitting = partial_bytes(problem_, target) / (split.slot_floats * sizeof(float));
      split.min_tiles = Divisor(tuning_.min_part_keys / kTileKeys);
      const int most = int(clamped<int64_t>(fitting, 1, kMostFreeParts));
      split.parts =
          Divisor(smaller(wished(pass_.choice.splits, best_parts(resident_blocks, most)), most));
    }
    const int64_t blocks = row_blocks_ * problem_.kv_heads;
    shape_.items = int32_t(blocks * split.parts.value() * shape_.value_blocks.value());
    shape_.join_slices = int32_t(
        ceil_div(smaller<int64_t>(rows_, shape_.block_rows.value()), kAidThreads / kWarpSize));
    if (split.parts.value() == 1) return;
    plan_.join = {Group::prefill_aids, kJoinParts, blocks * shape_.join_slices, kAidThreads, 0};
  }

  static int64_t cell_count(bool varies, int64_t covered, int64_t most, int64_t size) {
    if (!varies && covered == most) return 1;
    return smaller(ceil_div(covered, size) + 1, ceil_div(most, size));
  }

  // Cells grow wider until they fit. With too many rows for that, every tile reads the mask.
  void summarize_mask(const Target& target) {
    const Mask& mask = problem_.mask;
    MaskSummary summary{
        nullptr,
        mask.request_stride ? int32_t(problem_.batch) : 1,
        mask.head_stride ? problem_.kv_heads : 1,
        int32_t(cell_count(mask.query_stride, mask.queries * problem_.group,
                           problem_.max_queries * problem_.group, shape_.block_rows.value())),
        0,
        0};
    const double lines = double(summary.requests) * summary.heads * summary.row_blocks;
    if (lines > kMaskSummaryBytes) return;
    const auto columns = [&] {
      return cell_count(true, mask.keys, problem_.max_keys,
                        int64_t{shape_.tile_keys.value()} << summary.tile_bits);
    };
    while (lines * double(columns()) > kMaskSummaryBytes) ++summary.tile_bits;
    summary.columns = int32_t(columns());
    shape_.summary = summary;
    plan_.summarize = {Group::prefill_aids, kSummarizeMask,
                       smaller(summary.size(), 64 * target.device.multiprocessors), kAidThreads, 0};
  }

  const AttentionProblem& problem_;
  const PrefillTuning& tuning_;
  Pass& pass_;
  TiledPlan& plan_;
  TiledShape& shape_;
  const int64_t rows_;  // of one request and KV head
  const int32_t blocks_per_request_;
  int64_t row_blocks_;
};

std::string variant_name(const TiledVariant& variant, int is_bf16) {
  return concat("d", variant.dim, "_r", variant.unit_rows * larger(variant.warpgroups, 1), "_n",
                variant.keys, is_bf16 ? "_bf16" : "_fp16");
}

// Of two variants for the same head sizes, takes the second if the first would leave rows or
// multiprocessors idle. They give the same bits.
bool is_small(const AttentionProblem& problem, const Target& target, const Pass& pass,
              int block_rows) {
  if (pass.choice.tile_rows) return pass.choice.tile_rows < block_rows;
  const int64_t rows = pass.split.planned_queries * problem.group;
  const int64_t all_rows =
      (problem.cu_seqlens_q ? problem.packed_queries : problem.batch * problem.max_queries) *
      problem.heads;
  const int64_t whole_keys =
      2 * target.tuning.prefill.min_part_keys + target.tuning.prefill.join_keys;
  return rows <= block_rows * 2 / 3 ||
         (all_rows < int64_t{block_rows} * target.device.multiprocessors &&
          problem.likely_keys < whole_keys);
}

// ---- mma ----

int mma_shared_bytes(const AttentionProblem& problem, const TiledVariant& variant, int warps) {
  const int dim = variant.dim == kWideDim ? round_up(problem.dim(), kSlabChannels) : variant.dim;
  return kPrefillMmaHeaderBytes + 2 * variant.keys * (dim + variant.value_dim) +
         warps * variant.unit_rows * (2 * dim + 4);
}

// The first that holds the problem and fits the card, or null.
const TiledVariant* mma_variant(const AttentionProblem& problem, const Target& target) {
  for (const TiledVariant& variant : kPrefillMmaVariants) {
    if (holds(variant, problem) &&
        mma_shared_bytes(problem, variant, kFewestPrefillWarps) <= target.shared_bytes_per_block) {
      return &variant;
    }
  }
  return nullptr;
}

const char* mma_refusal(const AttentionProblem& problem, const Target& target, const Pass& pass) {
  if (const char* refusal = tiled_refusal(problem, target, pass)) return refusal;
  return mma_variant(problem, target) ? nullptr : kSharedMemoryRefusal;
}

void configure_mma(const AttentionProblem& problem, const Target& target, Pass& pass) {
  const TiledVariant* found = mma_variant(problem, target);
  if (found->dim <= 128 && is_small(problem, target, pass, kFewestPrefillWarps * found->unit_rows))
    ++found;
  const TiledVariant& variant = *found;
  const int index = int(found - kPrefillMmaVariants);
  const int64_t useful = ceil_div(pass.split.planned_queries * problem.group, variant.unit_rows);
  const int most = clamped(wished(pass.choice.warps, target.tuning.prefill.mma_warps[index]),
                           kFewestPrefillWarps, kMostPrefillWarps);
  int warps = int(clamped<int64_t>(useful, kFewestPrefillWarps, most));
  while (mma_shared_bytes(problem, variant, warps) > target.shared_bytes_per_block) --warps;
  const int bytes = mma_shared_bytes(problem, variant, warps);
  const int blocks =
      clamped(target.shared_bytes_per_multiprocessor / (bytes + kReservedSharedBytes), 1,
              kMostPrefillWarps / warps);
  TiledPlanner planner(problem, target, pass, variant, warps * variant.unit_rows,
                       blocks * target.device.multiprocessors);
  pass.launch = {Group::prefill_mma, 2 * index + (working_type(problem) == Type::kBf16),
                 planner.plan().shape.items, warps * kWarpSize, bytes};
}

std::string mma_name(int variant) {
  return variant_name(kPrefillMmaVariants[variant / 2], variant % 2);
}

// ---- wgmma ----

const char* wgmma_refusal(const AttentionProblem& problem, const Target& target, const Pass& pass) {
  if (const char* refusal = tiled_refusal(problem, target, pass)) return refusal;
  return larger(problem.dim(), problem.value_dim()) > 256 ? kHeadSizeRefusal : nullptr;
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
  const TiledVariant& variant = kPrefillWgmmaVariants[index];
  const int rows = variant.warpgroups * variant.unit_rows,
            multiprocessors = target.device.multiprocessors;
  TiledPlan& plan = TiledPlanner(problem, target, pass, variant, rows, multiprocessors).plan();
  TiledShape& shape = plan.shape;
  shape.box_keys = box_keys;
  shape.keys_end_with_array = !problem.page_table && !problem.kv_lens && !problem.cu_seqlens_k;
  shape.hands_over_rows = uses_tma && variant.query_stages == 2 && !shape.pads_keys &&
                          shape.items > multiprocessors && pass.split.parts.value() == 1 &&
                          problem.out.layout.format != Type::kF32 &&
                          problem.out.layout.alignment == 16;
  plan.deals_items = shape.items > multiprocessors && shape.items < 1 << kCounterBits;
  pass.launch = {uses_tma ? Group::prefill_wgmma : Group::prefill_wgmma_gather,
                 2 * index + (working_type(problem) == Type::kBf16),
                 smaller(shape.items, multiprocessors), (1 + variant.warpgroups) * 4 * kWarpSize,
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
