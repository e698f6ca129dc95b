// The host side of the decode kernels: what they take, and how they are launched.
#include "ops/attention/common/constraints.h"
#include "ops/attention/common/split_plan.h"
#include "ops/attention/common/turing.h"
#include "ops/attention/decode/tile_plan.h"
#include "ops/attention/decode/tuning.h"

namespace fatattn {
namespace {

static_assert(kDecodeMmaVariants[0].rows == kFewestDecodeRows);

constexpr Features kFeatures = kHasCausal | kHasWindow | kHasSoftcap | kHasSinks | kHasAlibi |
                               kHasMask | kHasPackedQueries | kHasPackedKeys | kHasKeyLengths |
                               kHasPages | kHasScales | kHasLse;

constexpr int kCheaplyCombinedParts = 16;
constexpr int kUsualWarps = 4;  // or more, among which a block divides its keys
// Ranges start one after another if each has so many requests and bytes.
constexpr int kStaggeredRequests = 4, kStaggeredRangeBytes = 1 << 20;

// The variant with the smallest head size that fits, and then the fewest rows that hold `rows`.
template <size_t kCount>
int decode_variant(const DecodeVariant (&variants)[kCount], int dim, int64_t rows) {
  int found = 0;
  while (variants[found].dim < dim) ++found;
  while (variants[found].rows < rows && found + 1 < int(kCount) &&
         variants[found + 1].dim == variants[found].dim) {
    ++found;
  }
  return found;
}

// What a block of one decode variant needs in shared memory.
struct DecodeFootprint {
  DecodeVariant variant;
  int index;
  DecodeConfig config{};
  int query_bytes, result_bytes, live_rows;
  bool has_runs;

  DecodeFootprint(const AttentionProblem& problem, const TunedTarget& target, Tier tier,
                  int64_t rows, int tile_rows = 0) {
    const int dim = fk::max(problem.dim(), problem.value_dim());
    const bool is_mma = tier == Tier::kMma;
    const int64_t block_rows = tile_rows ? fk::min<int64_t>(rows, tile_rows) : rows;
    index = is_mma ? decode_variant(kDecodeMmaVariants, dim, block_rows)
                   : decode_variant(kDecodeSimtVariants, dim, block_rows);
    variant = is_mma ? kDecodeMmaVariants[index] : kDecodeSimtVariants[index];
    config.k = decode_tile(problem.k, problem.v, variant.dim);
    config.v = decode_tile(problem.v, problem.k, variant.dim);
    config.pads_keys = is_mma && problem.dim() < variant.dim;
    config.stage_bytes = kTileKeys * (config.k.pitch + config.v.pitch) + sizeof(StageHeader);
    const Image* image = target.image(is_mma ? Group::decode_mma : Group::decode_simt);
    live_rows = int(fk::min<int64_t>(rows, variant.rows));
    result_bytes = round_up(live_rows * KeySplit::floats_per_record(variant.dim) * 4, 128);
    config.warp_bytes =
        fk::max(decode_stages(image ? image->sm : target.sm) * config.stage_bytes, result_bytes);
    const Type q_type = problem.q.layout.format;
    const bool is_finer =
        problem.k.layout.format == Type::kBf16 ? q_type != Type::kBf16 : q_type == Type::kF32;
    config.query_terms = is_mma && is_finer ? 2 : 1;
    query_bytes = config.query_terms * variant.rows *
                  (is_mma ? mma_query_pitch(variant.dim) : simt_query_pitch(variant.dim));
    config.run_keys = kUsualWarps * longest_sum(q_type == Type::kBf16);
    // What fits beside the carry decides the count of warps, and so the bits.
    has_runs = problem.max_keys > config.run_keys || target.options.batch_invariant;
    config.has_head_arrays = has_head_arrays(problem);
  }

  // Takes the specialized twin of an mma variant, if the problem is one that it is for.
  void specialize(AttentionProblem problem, const TunedTarget& target) {
    if (!problem.out) problem.out = problem.q;  // a query may leave it out
    for (const DecodeVariant& twin : kDecodeMmaVariants) {
      if (twin.specialized == Type::kNone || twin.dim != variant.dim || twin.rows != variant.rows ||
          twin.is_turings != loads_turing_code(Group::decode_mma, target))
        continue;
      bool holds = true;
      for_each_specialized_field(problem, config, twin.specialized, twin.dim,
                                 [&](auto field, auto value) { holds &= field == value; });
      if (!holds) continue;
      variant = twin;
      index = int(&twin - kDecodeMmaVariants);
      return;
    }
  }

  int carry_bytes() const { return has_runs ? live_rows * variant.dim / 4 * kCarryBytes : 0; }

  // Without the cached requests.
  int block_bytes(int warps) const {
    return warps * config.warp_bytes + query_bytes + carry_bytes() +
           variant.rows * int(sizeof(DecodeRow)) + kDecodeBlockBytes;
  }

  // The next call's blocks start wherever there is room. Room for only some of them would leave
  // multiprocessors unevenly loaded, so this asks for enough memory that all or none fit.
  int evenly_resident(int bytes, Occupancy occupancy, const TunedTarget& target) const {
    const int blocks = occupancy.blocks;
    const bool twice_fits = bytes <= target.shared_bytes_each(2 * blocks) &&
                            2 * blocks * occupancy.warps * kWarpSize <= variant.max_threads;
    return fk::max(bytes,
                   fk::min(target.shared_bytes_each((twice_fits ? 2 * blocks : blocks) + 1) + 128,
                           target.shared_bytes_each(blocks)));
  }

  // Gives up warps, and then resident blocks.
  Occupancy fit(Occupancy wanted, const TunedTarget& target) const {
    for (;; --wanted.blocks) {
      const int fitting =
          (target.shared_bytes_each(wanted.blocks) - block_bytes(0)) / config.warp_bytes;
      const int warps =
          fk::min(fk::min(wanted.warps, fitting), variant.max_threads / kWarpSize / wanted.blocks);
      if (warps >= fk::min(wanted.warps, 2) || wanted.blocks == 1) {
        return {wanted.blocks, fk::max(warps, 1)};
      }
    }
  }
};

const char* decode_refusal(const Pass& pass, const TunedTarget& target, Tier tier) {
  const AttentionProblem& problem = pass.problem;
  if (!pass.is_short) {
    return problem.cu_seqlens_q ? "it is for the few query tokens of a decode step; if no sequence "
                                  "has more, say so with max_seqlen_q"
                                : "it is for the few query tokens of a decode step";
  }
  if (const char* refusal = vec8_refusal(problem)) return refusal;
  if (fk::max(problem.dim(), problem.value_dim()) > 256) return kHeadSizeRefusal;
  const int64_t queries = fk::max<int64_t>(pass.planned_queries, kStepQueries);
  const double blocks =
      double(problem.batch) * problem.heads * queries * fk::max(target.options.splits, 64);
  if (!problem.fits_32_bits() || blocks >= 0x1p33) return kCounterRefusal;
  const DecodeFootprint largest(problem, target, tier, problem.group * queries);
  if (largest.block_bytes(1) > target.shared_bytes_per_block) return kSharedMemoryRefusal;
  return nullptr;
}

class DecodePlanner {
 public:
  DecodePlanner(const Pass& pass, const TunedTarget& target, Tier tier, PassPlan& plan)
      : problem_(pass.problem),
        target_(target),
        pass_(pass),
        plan_(plan),
        tier_(tier),
        rows_(problem_.group * pass.planned_queries),
        footprint_(chosen_footprint()),
        row_blocks_(int(ceil_div(rows_, footprint_.variant.rows))),
        blocks_per_part_(problem_.kv_heads * row_blocks_),
        tile_bytes_(kTileKeys * (footprint_.config.k.row_bytes + footprint_.config.v.row_bytes)),
        tiles_(most_tiles(problem_, pass.planned_queries)),
        stream_(stream_tuning()),
        occupancy_(footprint_.fit(wanted_occupancy(), target)) {}

  void plan() {
    KeySplit& split = plan_.split;
    const int resident = occupancy_.blocks * target_.device.multiprocessors;
    const SplitLimits limits = split_limits(fk::max(resident / blocks_per_part_, 1));
    if (!split_as_asked(pass_, target_, split, limits.most_parts, limits.segment_cost)) {
      split_freely(pass_, target_, limits, split);
      if (!split.is_stream_k && !pass_.overrides.warps) try_one_round();
    }
    const int64_t blocks =
        (split.is_stream_k ? 1 : problem_.batch) * split.parts.value() * blocks_per_part_;
    split.is_one_wave = blocks <= resident && !split.keeps_splits;

    const int threads = occupancy_.warps * kWarpSize,
              bytes = footprint_.block_bytes(occupancy_.warps);
    const int64_t with_requests = bytes + problem_.batch * int64_t(sizeof(SplitRequest));
    const bool caches = problem_.has_varying_lengths() && problem_.batch <= 4 * threads &&
                        with_requests <= target_.shared_bytes_each(occupancy_.blocks);
    plan_.emplace<DecodeConfig>() = config(caches);
    plan_.add_main({.group = tier_ == Tier::kMma ? Group::decode_mma : Group::decode_simt,
                    .variant = footprint_.index,
                    .grid = {blocks},
                    .threads = threads,
                    .shared_bytes = footprint_.evenly_resident(caches ? int(with_requests) : bytes,
                                                               occupancy_, target_),
                    .pdl = true});
  }

 private:
  const StreamTuning& stream_tuning() const {
    const DecodeTuning& tuning = target_.tuning(kDecodeTuning);
    // With one stage, only more warps can cover the loads.
    if (tier_ == Tier::kSimt || is_turing(Group::decode_mma, target_)) return tuning.packed;
    const Type k = problem_.k.layout.format, v = problem_.v.layout.format;
    const bool is_light = tile_bytes_ <= 4096;
    if (!is_block(k) && !is_block(v)) return is_light ? tuning.light : tuning.plain;
    const bool is_heavy = k == Type::kQ8_0 && v == k && !is_light && problem_.kv_heads > 1;
    return is_heavy ? tuning.heavy : tuning.packed;
  }

  DecodeFootprint chosen_footprint() const {
    DecodeFootprint footprint(problem_, target_, tier_, rows_, pass_.overrides.tile_rows);
    if (tier_ == Tier::kMma && !target_.options.batch_invariant)
      footprint.specialize(problem_, target_);
    return footprint;
  }

  Occupancy wanted_occupancy() const {
    const Occupancy usual = usual_occupancy();
    return {fk::min(value_or(pass_.overrides.blocks, usual.blocks), kMostBlocksPerMultiprocessor),
            value_or(pass_.overrides.warps, usual.warps)};
  }

  Occupancy usual_occupancy() const {
    if (target_.options.batch_invariant) {
      // The warp count orders the sums, so it must suit the most rows that any batch could bring.
      return DecodeFootprint(problem_, target_, tier_, problem_.group * kStepQueries)
          .fit(stream_.many_requests, target_);
    }
    const int64_t blocks = problem_.batch * blocks_per_part_;
    const int multiprocessors = target_.device.multiprocessors;
    if (blocks > multiprocessors) return stream_.many_requests;
    // Ranges that straddle requests turn over too.
    const int ranges = stream_k_ranges(problem_.batch, multiprocessors / blocks_per_part_);
    if (ranges % problem_.batch != 0) return stream_.many_requests;
    return is_short_call() ? stream_.short_call : stream_.few_requests;
  }

  bool is_short_call() const {
    const double bytes = double(problem_.batch) * blocks_per_part_ * double(tiles_) * tile_bytes_;
    return bytes <= 1024.0 * stream_.short_kilobytes * target_.device.multiprocessors;
  }

  SplitLimits split_limits(int most_parts) const {
    const auto tiles_of = [&](int kilobytes) { return ceil_div(kilobytes << 10, tile_bytes_); };
    // Parts also stay cheap while they leave half of the card to the next call.
    const int64_t idle = target_.device.multiprocessors / 2 / (problem_.batch * blocks_per_part_);
    const int64_t worth_combining =
        fk::max<int64_t>(fk::max<int64_t>(kCheaplyCombinedParts, idle),
                         tiles_ * tile_bytes_ / (stream_.many_parts_kilobytes << 10));
    return {most_parts, worth_combining, tiles_of(stream_.min_part_kilobytes),
            tiles_of(stream_.segment_kilobytes), tiles_of(stream_.segment_kilobytes) / 8};
  }

  // With a warp for every tile, one stage is enough. Further warps still speed up combining.
  void try_one_round() {
    const KeySplit& split = plan_.split;
    const int64_t part_tiles =
        fk::max<int64_t>(ceil_div(tiles_, split.parts.value()), split.min_tiles.value());
    DecodeFootprint single = footprint_;
    single.config.warp_bytes = fk::max(single.config.stage_bytes, single.result_bytes);
    // Should a request pass the caller's hint, a further tile has no stage, and needs another run.
    const bool is_hinted =
        split.max_queries > split.planned_queries || problem_.likely_keys < problem_.max_keys;
    single.has_runs |= is_hinted;
    const int most_warps = single.fit({occupancy_.blocks, stream_.one_round_warps}, target_).warps;
    if (part_tiles > most_warps || single.block_bytes(1) > target_.shared_bytes_per_block) return;
    const int64_t combining_warps =
        fk::min<int64_t>(rows_, single.variant.rows) * single.variant.dim / (4 * kWarpSize);
    occupancy_.warps = int(fk::clamp<int64_t>(combining_warps, part_tiles, most_warps));
    if (is_hinted) single.config.run_keys = occupancy_.warps * kTileKeys;
    footprint_ = single;
  }

  DecodeConfig config(bool caches_requests) const {
    DecodeConfig config = footprint_.config;
    config.group = Divisor(problem_.group);
    config.page_size = endless_page_size(problem_);
    config.row_blocks = Divisor(row_blocks_);
    config.blocks_per_part = Divisor(blocks_per_part_);
    config.queries_offset = occupancy_.warps * config.warp_bytes;
    config.carry_offset = config.queries_offset + footprint_.query_bytes;
    config.rows_offset = config.carry_offset + footprint_.carry_bytes();
    const int prefetched =
        is_short_call() ? stream_.short_prefetch_kilobytes : stream_.prefetch_kilobytes;
    config.prefetch_tiles = ceil_div(prefetched << 10, tile_bytes_ * occupancy_.warps);
    const int ranges = plan_.split.parts.value();
    if (plan_.split.is_stream_k && problem_.batch >= kStaggeredRequests * ranges) {
      config.stagger_cycles = stream_.stagger_cycles / ranges;
      config.staggered_tiles = kStaggeredRangeBytes / tile_bytes_;
    }
    config.caches_requests = caches_requests;
    return config;
  }

  const AttentionProblem& problem_;
  const TunedTarget& target_;
  const Pass& pass_;
  PassPlan& plan_;
  const Tier tier_;
  const int64_t rows_;
  DecodeFootprint footprint_;
  const int row_blocks_, blocks_per_part_, tile_bytes_;
  const int64_t tiles_;
  const StreamTuning& stream_;
  Occupancy occupancy_;
};

template <Tier kTier>
void plan_decode(const Pass& pass, const TunedTarget& target, PassPlan& plan) {
  DecodePlanner(pass, target, kTier, plan).plan();
}

void launch_decode(const Pass& pass, const PassPlan& plan, void* workspace, gpu::Stream& stream) {
  const auto params = params_of(pass, plan, plan.get<DecodeConfig>(), workspace);
  stream.launch(plan.main(), &params);
}

const char* decode_mma_refusal(const Pass& pass, const TunedTarget& target) {
  const AttentionProblem& problem = pass.problem;
  if (has_f32_cache(problem)) return kF32CacheRefusal;
  if (const char* refusal = turing_refusal(Group::decode_mma, problem, target)) return refusal;
  return decode_refusal(pass, target, Tier::kMma);
}

const char* decode_simt_refusal(const Pass& pass, const TunedTarget& target) {
  return decode_refusal(pass, target, Tier::kSimt);
}

template <const auto& kVariants>
std::string decode_name(int variant) {
  const auto [dim, rows, threads, specialized, is_turings] = kVariants[variant];
  return concat("d", dim, "_r", rows,
                specialized == Type::kNone ? "" : concat("_", name_of(specialized)));
}

}  // namespace

extern const AttentionKernel kDecodeMma{
    .group = Group::decode_mma,
    .tier = Tier::kMma,
    .features = kFeatures,
    .refusal = decode_mma_refusal,
    .plan = plan_decode<Tier::kMma>,
    .launch = launch_decode,
    .variant_name = decode_name<kDecodeMmaVariants>,
};

extern const AttentionKernel kDecodeSimt{
    .group = Group::decode_simt,
    .tier = Tier::kSimt,
    .features = kFeatures,
    .refusal = decode_simt_refusal,
    .plan = plan_decode<Tier::kSimt>,
    .launch = launch_decode,
    .variant_name = decode_name<kDecodeSimtVariants>,
};

}  // namespace fatattn
