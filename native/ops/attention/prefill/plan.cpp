// The host side of the tensor-core prefill kernels: what they take, and how they are launched.
#include <numeric>
#include <utility>

#include "ops/attention/common/constraints.h"
#include "ops/attention/common/split_plan.h"
#include "ops/attention/common/turing.h"
#include "ops/attention/prefill/slabs.h"
#include "ops/attention/prefill/tuning.h"

namespace fatattn {
namespace {

constexpr Features kFeatures = kHasCausal | kHasWindow | kHasSoftcap | kHasSinks | kHasAlibi |
                               kHasMask | kHasPackedQueries | kHasPackedKeys | kHasKeyLengths |
                               kHasPages | kHasScales | kHasLse;

constexpr int kMostFreeParts = 64;

bool holds(const PrefillVariant& variant, const AttentionProblem& problem) {
  return problem.dim() <= variant.blocks * variant.dim &&
         (problem.value_dim() <= variant.blocks * variant.value_dim || variant.dim == kWideDim);
}

// A block made from fp16 can round up past fp16's range, and bf16 has room for any block.
CacheCells cells_of(const AttentionProblem& problem, const RowLayout& layout) {
  const bool is_wide =
      problem.q.layout.format == Type::kBf16 || working_type(problem) == Type::kBf16;
  return {int32_t(row_bytes(layout.format, kSlabChannels)),
          int32_t(row_bytes(layout.format, layout.channels)),
          is_wide ? headroom_bits(layout.format) : is_block(layout.format)};
}

void describe_cache(const AttentionProblem& problem, PrefillConfig& config) {
  config.page_size = Divisor(int32_t(fk::max<int64_t>(problem.page_size, 1)));
  config.k = cells_of(problem, problem.k.layout);
  config.v = cells_of(problem, problem.v.layout);
}

const char* shared_refusal(const Pass& pass, const TunedTarget& target) {
  const AttentionProblem& problem = pass.problem;
  if (has_f32_cache(problem)) return kF32CacheRefusal;
  if (problem.q_rope) return kSplitRopeRefusal;  // whatever else its strides are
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

// What the two tiers share: the items, their parts, and the summary of the mask.
class PrefillPlanner {
 public:
  PrefillPlanner(const Pass& pass, const TunedTarget& target, PassPlan& plan,
                 const PrefillVariant& variant, int block_rows, int resident_blocks)
      : problem_(pass.problem),
        tuning_(target.tuning(kPrefillTuning)),
        pass_(pass),
        plan_(plan),
        state_(plan.emplace<PrefillState>()),
        config_(state_.config),
        resident_blocks_(resident_blocks),
        rows_(pass.planned_queries * problem_.group),
        blocks_per_request_(int32_t(ceil_div(rows_, block_rows))) {
    const AttentionProblem& problem = problem_;
    static_cast<GangPlan&>(config_) = tiling_of(problem, block_rows, variant.keys);
    describe_cache(problem, config_);
    config_.value_blocks =
        Divisor(fk::max(ceil_div(problem.value_dim(), variant.value_dim), variant.blocks));
    config_.value_block_channels = variant.value_dim;
    config_.copies_queries =
        problem.q.layout.format == working_type(problem) && problem.q.layout.has_aligned_vec8s();
    config_.pads_keys =
        problem.dim() < (variant.dim == kWideDim ? round_up(problem.dim(), kSlabChannels)
                                                 : variant.blocks * variant.dim);
    config_.has_mask_chunks =
        problem.mask.is_aligned() && problem.mask.keys * problem.mask.key_stride % 16 == 0;
    number_rows();
    cut_keys(target);
    if (problem.mask) summarize_mask(target);
  }

  PrefillConfig& config() { return config_; }

  // The count of blocks that stay resident and take one item after another.
  int persist() {
    state_.deals_items = config_.items > resident_blocks_ && config_.items < 1 << kCounterBits;
    return config_.places ? resident_blocks_ : fk::min(config_.items, resident_blocks_);
  }

 private:
  void number_rows() {
    row_blocks_ = problem_.batch * blocks_per_request_;
    config_.row_blocks_per_request = blocks_per_request_;
    const int64_t packed =
        problem_.packed_queries * problem_.group / config_.block_rows.value() + problem_.batch;
    const bool may_be_overlong = pass_.max_queries > pass_.planned_queries;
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
                         ceil_div(2 * resident_blocks_, blocks_per_request_));
    config_.section_streams = int32_t(ceil_div(streams, ceil_div(streams, most)));
  }

  // The count of parts that should finish soonest, in units of one tile's time.
  int best_parts(int64_t most) const {
    const int64_t tokens =
        problem_.cu_seqlens_q ? problem_.packed_queries : problem_.batch * problem_.max_queries;
    const int64_t items = ceil_div(tokens, pass_.planned_queries) * blocks_per_request_ *
                          problem_.kv_heads * config_.value_blocks.value();
    const double keys = double(most_tiles(problem_, pass_.planned_queries)) * kTileKeys;
    const auto cost = [&](int parts) {
      return double(ceil_div(items * parts, resident_blocks_)) *
                 (keys / parts + tuning_.item_keys) +
             (parts > 1 ? tuning_.combine_keys + parts * tuning_.combine_keys / 32 : 0);
    };
    int best = 1;
    for (int parts = 2; parts <= fk::min<double>(most, keys / tuning_.min_part_keys) &&
                        items < 2 * resident_blocks_;
         ++parts) {
      if (cost(parts) < 0.95 * cost(best)) best = parts;
    }
    return best;
  }

  void cut_keys(const TunedTarget& target) {
    KeySplit& split = plan_.split;
    int64_t slot_queries = problem_.batch * split.planned_queries;
    config_.record_queries = int32_t(split.planned_queries);
    if (problem_.cu_seqlens_q && problem_.packed_queries < slot_queries) {
      slot_queries = problem_.packed_queries;
      config_.record_queries = 0;
    }
    split.slot_floats = slot_queries * problem_.heads * split.record_floats;
    const int64_t units = row_blocks_ * problem_.kv_heads * config_.value_blocks.value();
    if (!split_as_asked(pass_, target, split)) {
      const int64_t fitting = partial_bytes(problem_, target) / (split.slot_floats * sizeof(float));
      split.min_tiles = Divisor(tuning_.min_part_keys / kTileKeys);
      const int most = int(fk::clamp<int64_t>(fitting, 1, kMostFreeParts));
      offer_gangs(target);
      // Gangs are better than splits that take several waves.
      const int best =
          best_parts(config_.places ? fk::min<int64_t>(most, resident_blocks_ / units) : most);
      split.parts = Divisor(fk::min(value_or(pass_.overrides.splits, best), most));
      if (config_.places && !problem_.has_varying_lengths() && favours_items()) config_.places = 0;
    }
    plan_.gang_places = config_.places;
    config_.items = int32_t(units * split.parts.value());
    split.is_one_wave = config_.items <= resident_blocks_;
  }

  // Unless no item can be long enough to hold up the others.
  void offer_gangs(const TunedTarget& target) {
    if (most_tiles(problem_, pass_.planned_queries) * kTileKeys <= 2 * tuning_.min_part_keys)
      return;
    // Blocks for the same rows share a slot.
    config_.gang_slot_floats =
        plan_gangs(pass_, target, resident_blocks_ / config_.value_blocks.value(),
                   {.item = tuning_.gang_keys,
                    .combine = tuning_.cut_keys,
                    .snap = tuning_.snap_keys,
                    .least_part = tuning_.min_part_keys},
                   config_);
  }

  // What the kernel would find, when all requests are as long as they can be.
  bool favours_items() const {
    Survey survey{};
    survey.add(problem_, plan_.split, config_, problem_.request(0));
    for (uint32_t& length : survey.lengths) length *= uint32_t(problem_.batch);
    survey.items *= uint32_t(problem_.batch);
    return survey.favours_items(plan_.split, config_, survey.range_size(config_, 0));
  }

  static int64_t cell_count(bool varies, int64_t covered, int64_t most, int64_t size) {
    if (!varies && covered == most) return 1;
    return fk::min(ceil_div(covered, size) + 1, ceil_div(most, size));
  }

  // Cells grow wider until they fit. With too many rows for that, every tile reads the mask.
  void summarize_mask(const TunedTarget& target) {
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
    state_.summary_blocks = fk::min(ceil_div(summary.size(), config_.cells_per_block()),
                                    64 * target.device.multiprocessors);
  }

  const AttentionProblem& problem_;
  const PrefillTuning& tuning_;
  const Pass& pass_;
  PassPlan& plan_;
  PrefillState& state_;
  PrefillConfig& config_;
  const int resident_blocks_;
  const int64_t rows_;  // of one request and KV head
  const int32_t blocks_per_request_;
  int64_t row_blocks_;
};

std::string variant_name(const PrefillVariant& variant, int is_bf16) {
  return concat("d", fk::min(variant.blocks * variant.dim, kMaxHeadDim), "_r",
                variant.unit_rows * fk::max(variant.warpgroups, 1), "_n", variant.keys,
                is_bf16 ? "_bf16" : "_fp16");
}

// Of two variants for the same head sizes, takes the second if the first would leave rows or
// multiprocessors idle. They give the same bits.
bool is_small(const AttentionProblem& problem, const TunedTarget& target, const Pass& pass,
              int block_rows) {
  if (pass.overrides.tile_rows) return pass.overrides.tile_rows < block_rows;
  const int64_t rows = pass.planned_queries * problem.group;
  const int64_t all_rows =
      (problem.cu_seqlens_q ? problem.packed_queries : problem.batch * problem.max_queries) *
      problem.heads;
  const PrefillTuning& tuning = target.tuning(kPrefillTuning);
  const int64_t whole_keys = 2 * tuning.min_part_keys + tuning.combine_keys;
  return rows <= block_rows * 2 / 3 ||
         (all_rows < int64_t{block_rows} * target.device.multiprocessors &&
          problem.likely_keys < whole_keys);
}

// `kPlanMain` gives the main launch, which with slabs is that of every round.
template <auto kPlanMain, bool kGathersSlowly>
void plan_prefill(const Pass& pass, const TunedTarget& target, PassPlan& plan) {
  const Slabs slabs(pass, target, kGathersSlowly);
  const AttentionProblem source = slabs.rounds ? slabs.source(pass.problem, 0) : pass.problem;
  const AttentionProblem problem =
      slabs.rounds ? slabs.over_slab(source, slabs.target(source, nullptr, 0)) : source;
  const Launch main = kPlanMain(pass.over(problem), target, plan);
  PrefillState& state = plan.get<PrefillState>();
  state.slabs = slabs;
  plan.slab_rounds = slabs.rounds;
  plan.may_spill = slabs.may_spill;
  if (slabs.rounds) {
    state.config.k.headroom_bits = cells_of(source, source.k.layout).headroom_bits;
    state.config.v.headroom_bits = cells_of(source, source.v.layout).headroom_bits;
    state.slab_blocks =
        int(fk::clamp<int64_t>(ceil_div(slabs.tasks(source), kAidWarps), 1,
                               2 * kResidentAidBlocks * target.device.multiprocessors));
  }
  if (state.summary_blocks + state.slab_blocks) {
    plan.add({.group = Group::prefill_aids,
              .variant = slabs.rounds ? 1 + (working_type(problem) == Type::kBf16) : 0,
              .grid = {state.summary_blocks + state.slab_blocks},
              .threads = kAidThreads,
              .shared_bytes = slabs.rounds ? kAidWarps * kSlabTaskBytes : 0,
              .pdl = true});
  }
  plan.add_main(main);
}

void launch_main(const Launch& launch, const PrefillParams& common, gpu::Stream& stream) {
  if (launch.group == Group::prefill_mma) return stream.launch(launch, &common);
  WgmmaParams params{{}, {}, common};
  if (launch.group == Group::prefill_wgmma) {
    params.k = map_cache(common.problem, common.problem.k, common.config.box_keys);
    params.v = map_cache(common.problem, common.problem.v, common.config.box_keys);
  }
  stream.launch(launch, &params);
}

void launch_prefill(const Pass& pass, const PassPlan& plan, void* workspace, gpu::Stream& stream) {
  const auto& [config, slabs, summary_blocks, slab_blocks, deals_items] = plan.get<PrefillState>();
  PrefillParams params = params_of(pass, plan, config, workspace);
  params.config.summary.cells = static_cast<uint8_t*>(workspace) + kCounterBytes;
  if (deals_items) params.config.counter = static_cast<uint64_t*>(workspace);
  if (pass.is_spill) params.config.has_spilled = slabs.has_spilled(workspace);
  for (int round = 0; round < fk::max(slabs.rounds, 1); ++round) {
    AidParams aid{params, {}, summary_blocks};
    if (slabs.rounds) {
      const AttentionProblem& source = aid.common.problem = slabs.source(pass.problem, round);
      describe_cache(source, aid.common.config);
      aid.slab = slabs.target(source, workspace, round);
      params.problem = slabs.over_slab(source, aid.slab);
      // The summary still holds if only the heads have changed, and they share the mask.
      if (!source.mask.head_stride && round % (pass.problem.kv_heads / slabs.kv_heads))
        aid.summary_blocks = 0;
    }
    if (aid.summary_blocks + slab_blocks) {
      Launch launch = plan.launches()[0];
      launch.grid = {aid.summary_blocks + slab_blocks};
      stream.launch(launch, &aid);
    }
    launch_main(plan.main(), params, stream);
  }
}

// ---- mma ----

// Of the narrowest that hold the problem and fit the card, the first with the most rows or, if
// `is_small`, with the fewest. Null if there is none.
const PrefillVariant* mma_variant(const AttentionProblem& problem, const TunedTarget& target,
                                  bool is_small = false) {
  const int room = shared_bytes_for(Group::prefill_mma, target);
  // Under `as_arch`, a later card has Turing's limits without its code.
  const auto may_run = [&](int index) {
    return is_built_for(index, is_turing(Group::prefill_mma, target)) &&
           is_built_for(index, loads_turing_code(Group::prefill_mma, target));
  };
  const auto rank = [&](const PrefillVariant& variant) {
    return std::pair(variant.dim, is_small ? variant.unit_rows : -variant.unit_rows);
  };
  const PrefillVariant* found = nullptr;
  for (const PrefillVariant& variant : kPrefillMmaVariants) {
    const int index = int(&variant - kPrefillMmaVariants);
    if (may_run(index) && holds(variant, problem) &&
        mma_shared_bytes(index, problem.dim(), kFewestPrefillWarps) <= room &&
        (!found || rank(variant) < rank(*found)))
      found = &variant;
  }
  return found;
}

const char* mma_refusal(const Pass& pass, const TunedTarget& target) {
  const AttentionProblem& problem = pass.problem;
  if (const char* refusal = shared_refusal(pass, target)) return refusal;
  if (const char* refusal = turing_refusal(Group::prefill_mma, problem, target)) return refusal;
  return mma_variant(problem, target) ? nullptr : kSharedMemoryRefusal;
}

Launch plan_mma(const Pass& pass, const TunedTarget& target, PassPlan& plan) {
  const AttentionProblem& problem = pass.problem;
  const PrefillVariant* found = mma_variant(problem, target);
  const PrefillVariant* small = mma_variant(problem, target, true);
  // Tiles of another size give other bits.
  if ((small->keys == found->keys || !target.options.batch_invariant) &&
      is_small(problem, target, pass, kFewestPrefillWarps * found->unit_rows))
    found = small;
  const PrefillVariant& variant = *found;
  const int index = int(found - kPrefillMmaVariants);
  const int64_t useful = ceil_div(pass.planned_queries * problem.group, variant.unit_rows);
  const int most =
      fk::clamp(value_or(pass.overrides.warps, target.tuning(kPrefillTuning).mma_warps[index]),
                kFewestPrefillWarps, kMostPrefillWarps);
  int warps = int(fk::clamp<int64_t>(useful, kFewestPrefillWarps, most));
  const int room = shared_bytes_for(Group::prefill_mma, target);
  while (mma_shared_bytes(index, problem.dim(), warps) > room) --warps;
  const int bytes = mma_shared_bytes(index, problem.dim(), warps);
  const int blocks =
      fk::clamp(target.shared_bytes_per_multiprocessor / (bytes + kReservedSharedBytes), 1,
                kMostPrefillWarps / warps);
  PrefillPlanner planner(pass, target, plan, variant, warps * variant.unit_rows,
                         blocks * target.device.multiprocessors);
  return {.group = Group::prefill_mma,
          .variant = 2 * index + (working_type(problem) == Type::kBf16),
          .grid = {planner.config().places ? planner.persist() : planner.config().items},
          .threads = warps * kWarpSize,
          .shared_bytes = bytes,
          .pdl = true};
}

std::string mma_name(int variant) {
  return variant_name(kPrefillMmaVariants[variant / 2], variant % 2);
}

// ---- wgmma ----

const char* wgmma_refusal(const Pass& pass, const TunedTarget& target) {
  const AttentionProblem& problem = pass.problem;
  if (const char* refusal = shared_refusal(pass, target)) return refusal;
  return problem.value_dim() > 512 ? "it takes values of up to 512 channels" : nullptr;
}

int box_keys(const AttentionProblem& problem, const PrefillVariant& variant) {
  return int(std::gcd(problem.page_size, variant.keys));
}

bool can_use_tma(const AttentionProblem& problem) {
  return problem.page_size % 8 == 0 && !converts_cache(problem) && suits_tma(problem, problem.k) &&
         suits_tma(problem, problem.v);
}

// The first of the narrowest that hold the problem.
int wgmma_variant(const Pass& pass, const TunedTarget& target, bool uses_tma) {
  const auto& variants = kPrefillWgmmaVariants;
  const auto width = [&](int index) { return variants[index].blocks * variants[index].dim; };
  const int first = uses_tma ? is_small(pass.problem, target, pass, 3 * variants[0].unit_rows)
                             : kFirstGatheringVariant;
  // The last has tiles of its own size, so a request's bits would depend on how it is loaded.
  const bool has_last = uses_tma && !target.options.batch_invariant;
  int found = kLastGatheringVariant;
  for (int index = found + has_last; index >= first; --index) {
    if (holds(variants[index], pass.problem) && width(index) <= width(found)) found = index;
  }
  return found;
}

Launch plan_wgmma(const Pass& pass, const TunedTarget& target, PassPlan& plan) {
  const AttentionProblem& problem = pass.problem;
  const bool uses_tma = can_use_tma(problem);
  const int index = wgmma_variant(pass, target, uses_tma);
  const PrefillVariant& variant = kPrefillWgmmaVariants[index];
  const int kernel = 2 * index + (working_type(problem) == Type::kBf16);
  const int multiprocessors =
      fk::max(target.device.multiprocessors / variant.blocks, 1) * variant.blocks;
  PrefillPlanner planner(pass, target, plan, variant, variant.warpgroups * variant.unit_rows,
                         multiprocessors);
  PrefillConfig& config = planner.config();
  config.box_keys = box_keys(problem, variant);
  config.keys_end_with_array = !problem.page_table && !problem.kv_lens && !problem.cu_seqlens_k;
  config.hands_over_rows = uses_tma && variant.query_stages == 2 && !config.pads_keys &&
                           config.items > multiprocessors &&
                           problem.q.layout.format == working_type(problem) &&
                           problem.out.layout.alignment == 16;
  const bool is_plain = config.copies_queries && problem.max_keys <= longest_sum(true);
  const bool is_specialized = uses_tma && (kernel % 2 == 0 || is_plain) &&
                              kernel < kTwinnedKernels && problem.softcap == 0 && !config.places &&
                              plan.split.parts.value() == 1;
  return {.group = uses_tma ? Group::prefill_wgmma : Group::prefill_wgmma_gather,
          .variant = kernel + is_specialized * kPrefillWgmmaKernels,
          .grid = {planner.persist()},
          .threads = (1 + variant.warpgroups) * 4 * kWarpSize,
          .shared_bytes = kPrefillWgmmaHeaderBytes + wgmma_shared_bytes(variant),
          .cluster = variant.blocks,
          .pdl = true};
}

std::string wgmma_name(int variant) {
  return variant_name(kPrefillWgmmaVariants[variant % kPrefillWgmmaKernels / 2], variant % 2);
}

}  // namespace

extern const AttentionKernel kPrefillWgmma{
    .group = Group::prefill_wgmma,
    .tier = Tier::kWgmma,
    .features = kFeatures,
    .refusal = wgmma_refusal,
    .plan = plan_prefill<plan_wgmma, true>,
    .launch = launch_prefill,
    .variant_name = wgmma_name,
};

extern const AttentionKernel kPrefillMma{
    .group = Group::prefill_mma,
    .tier = Tier::kMma,
    .features = kFeatures,
    .refusal = mma_refusal,
    .plan = plan_prefill<plan_mma, false>,
    .launch = launch_prefill,
    .variant_name = mma_name,
};

}  // namespace fatattn
