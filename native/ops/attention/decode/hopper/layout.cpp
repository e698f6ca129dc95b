#include "ops/attention/decode/hopper/layout.h"

#include "ops/attention/common/split_plan.h"
#include "ops/attention/decode/tile_plan.h"

namespace fatattn {
namespace {

constexpr int kLargestCluster = 2 * kPortableCluster;
constexpr int kWholeCard = 100;  // multiprocessors; a slice of one may lack room for large clusters
// A cluster lies within one group of multiprocessors. So only this share of them surely gets blocks
// before any gets a second, and only this share of all places can surely be filled.
constexpr float kSpreadShare = 0.85f, kFilledShare = 0.72f;
constexpr float kCrowdedTime = 1.06f;  // of reading, by blocks that are spread so unevenly
// In the stages of a multiprocessor. Less does not cover the latency, and more only queues.
constexpr int kFewestBytes = 32 << 10, kMostBytes = 128 << 10;

DecodeTile hopper_tile(const Rows& cache, const Rows& other, int dim) {
  DecodeTile tile = decode_tile(cache, other, dim);
  tile.pitch = hopper_pitch(cache.layout.format, dim);
  return tile;
}

// For one tile, from the machine code.
float instructions(const HopperShape& shape) {
  const Type type = shape.variant.specialized;
  const float unpacking = type == Type::kNone ? 2.4f : is_fp8(type) ? 1.0f : 0.5f;
  const float dim = float(shape.variant.dim);
  return 100 + dim * unpacking + float(shape.variant.rows / 8) * (50 + dim / 3);
}

class Search {
 public:
  Search(const Pass& pass, const TunedTarget& target, const HopperShape& shape)
      : problem_(pass.problem),
        wishes_(pass.overrides),
        target_(target),
        tuning_(target.tuning(kHopperTuning)),
        shape_(shape),
        multiprocessors_(target.device.multiprocessors),
        tiles_(int(fk::max<int64_t>(most_tiles(problem_, pass.planned_queries), 1))) {}

  HopperLayout run() {
    if (wishes_.blocks) try_blocks(fk::min(wishes_.blocks, kMostBlocksPerMultiprocessor));
    if (best_.warps) return best_;
    try_blocks(1);
    try_blocks(2);
    if (best_.warps) return best_;
    wishes_ = {};
    try_blocks(1);
    return best_;
  }

 private:
  // With so many on each multiprocessor.
  void try_blocks(int blocks) {
    const int most_ranges = fk::max(blocks * multiprocessors_ / shape_.streams, 1);
    const int most_parts = int(most_ranges / problem_.batch);
    if (most_parts == 0 || (!wishes_.splits && most_ranges % problem_.batch))
      consider(blocks, 0, stream_k_ranges(problem_.batch, most_ranges), false);
    if (most_parts == 0) return;

    const int wanted = fk::min(fk::min(value_or(wishes_.splits, most_parts), most_parts), tiles_);
    const int largest = multiprocessors_ >= kWholeCard ? kLargestCluster : kPortableCluster;
    const auto deal = [&](int parts, bool is_clustered) {
      consider(blocks, parts, parts * int(problem_.batch), is_clustered);
    };
    deal(wanted, false);
    // Clusters need room to spare, or one might have to wait for a second wave.
    const int clustered =
        fk::min(fk::min(wanted, largest), int(kFilledShare * float(blocks * multiprocessors_) /
                                              float(problem_.batch * shape_.streams)));
    if (blocks > 1 && clustered > 1) deal(clustered, true);
    if (wishes_.splits) return;
    if (blocks > 1 && clustered > 3) deal(1 << (bit_width(clustered - 1) - 1), true);
    for (int parts = wanted / 2; parts >= kLargestCluster; parts /= 2) deal(parts, false);
    if (wanted > 1) deal(1, false);
  }

  void consider(int blocks, int parts, int ranges, bool is_clustered) {
    HopperLayout layout{.parts = parts, .ranges = ranges, .cluster = is_clustered ? parts : 1};
    const int own_tiles = int(ceil_div(problem_.batch * tiles_, ranges));
    if (!fit(blocks, own_tiles, layout)) return;
    const int sharers = parts == 0 || shape_.may_be_uneven ? 1 : parts;
    const bool is_bf16 = problem_.q.layout.format == Type::kBf16;
    if (problem_.max_keys > int64_t{sharers} * layout.warps * longest_sum(is_bf16)) return;
    layout.streaming_us = streaming_us(layout, own_tiles);
    layout.total_us = layout.streaming_us + overhead_us(layout, blocks);
    if (!best_.warps || layout.total_us < best_.total_us) best_ = layout;
  }

  // Takes as many warps as fit and have work, and then stages.
  bool fit(int blocks, int own_tiles, HopperLayout& layout) const {
    const int room = target_.shared_bytes_each(blocks) - shape_.block_bytes(layout.cluster);
    layout.stages = fk::clamp(wishes_.stages, 2, kMostHopperStages);
    const int most = fk::min(room / shape_.warp_bytes(layout.stages),
                             shape_.variant.max_threads / kWarpSize / blocks);
    const int warp_bytes =
        fk::min(blocks, ceil_div(layout.ranges * shape_.streams, multiprocessors_)) *
        shape_.tile_bytes();
    // Unpacking blocks takes all the warps that there are.
    const int streaming = shape_.variant.specialized == Type::kNone
                              ? most
                              : kMostBytes / (layout.stages * warp_bytes);
    const int useful =
        fk::max(fk::min(own_tiles, streaming), fk::max(staging_warps(), kFewestHopperWarps));
    layout.warps = fk::min(most, value_or(wishes_.warps, useful));
    while (!wishes_.stages && layout.stages < kMostHopperStages &&
           layout.warps * layout.stages * warp_bytes < kFewestBytes &&
           layout.warps * shape_.warp_bytes(layout.stages + 1) <= room)
      ++layout.stages;
    return layout.warps > 0;
  }

  // That could load all of the queries at once.
  int staging_warps() const {
    return fk::min(ceil_div(shape_.rows * shape_.variant.dim, kVec8 * kWarpSize),
                   kMostHopperWarps / 2);
  }

  // Memory, the busiest multiprocessor or one warp may bound it.
  float streaming_us(const HopperLayout& layout, int own_tiles) const {
    const float bytes = float(shape_.tile_bytes()), work = instructions(shape_);
    const bool is_crowded = layout.cluster > 2;
    const float usable = float(multiprocessors_) * (is_crowded ? kSpreadShare : 1);
    const float busiest = ceilf(float(layout.ranges * shape_.streams) / usable) * float(own_tiles);
    const float rounds = float(ceil_div(own_tiles, layout.warps));
    const float memory = float(problem_.batch) * float(tiles_) * float(problem_.kv_heads) * bytes /
                         tuning_.bytes_per_us * (is_crowded ? kCrowdedTime : 1);
    const float drawing = fk::max(busiest * bytes / tuning_.multiprocessor_bytes_per_us,
                                  rounds * tuning_.latency_us / float(layout.stages));
    const float issuing = busiest * work / tuning_.instructions_per_us,
                waiting = rounds * work / tuning_.warp_instructions_per_us;
    const float computing = sqrtf(issuing * issuing + waiting * waiting);
    // The others still count a little, since the three overlap less as they come closer.
    return fk::max(memory, fk::max(drawing, computing)) + (drawing + computing) / 32;
  }

  float overhead_us(const HopperLayout& layout, int blocks) const {
    const float starting = float(layout.warps) * tuning_.warp_us +
                           float(ceil_div(staging_warps(), layout.warps)) * tuning_.staging_us;
    if (layout.cluster > 1) return starting + tuning_.cluster_us;
    const float each = float(layout.ranges) / float(problem_.batch);
    const bool is_cut = problem_.batch % layout.ranges != 0;
    const float combining = is_cut ? tuning_.workspace_us + each * tuning_.part_us : 0;
    if (layout.parts) return starting + combining;
    // Blocks that share a multiprocessor hide one another's turnovers.
    return starting + combining + tuning_.stream_k_us +
           tuning_.turnover_us / each / float(blocks * blocks);
  }

  const AttentionProblem& problem_;
  Overrides wishes_;
  const TunedTarget& target_;
  const HopperTuning& tuning_;
  const HopperShape& shape_;
  const int multiprocessors_, tiles_;
  HopperLayout best_{};
};

}  // namespace

HopperShape::HopperShape(const Pass& pass, int index) : variant(kHopperVariants[index]) {
  const AttentionProblem& problem = pass.problem;
  const int64_t all_rows = problem.group * pass.planned_queries;
  rows = int(fk::min<int64_t>(all_rows, variant.rows));
  row_blocks = int(ceil_div(all_rows, variant.rows));
  streams = problem.kv_heads * row_blocks;
  k = hopper_tile(problem.k, problem.v, variant.dim);
  v = hopper_tile(problem.v, problem.k, variant.dim);
  may_be_uneven = problem.cu_seqlens_q || (problem.batch > 1 && problem.kv_lens);
}

HopperLayout quickest_layout(const Pass& pass, const TunedTarget& target,
                             const HopperShape& shape) {
  return Search(pass, target, shape).run();
}

}  // namespace fatattn
