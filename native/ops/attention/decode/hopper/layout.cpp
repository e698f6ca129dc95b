#include "ops/attention/decode/hopper/layout.h"

#include "ops/attention/common/split_plan.h"
#include "ops/attention/decode/tile_plan.h"

namespace fatattn {
namespace {

constexpr int kMostSets = 16;  // that merged_records takes; also the largest cluster
// A cluster lies within one group of multiprocessors. Cards differ in how large each group is.
constexpr int kMostGroups = 8, kLargestGroup = 18;
// Beyond about this, blocks of rows drift too far apart to find one another's keys in L2.
constexpr float kSharedBytes = 32 << 20;
// In the stages of a multiprocessor. Less does not cover the latency, and more only queues.
constexpr int kFewestBytes = 32 << 10, kMostBytes = 128 << 10;
constexpr float kClearGain = 0.9f;  // as a share of the time

DecodeTile hopper_tile(const Rows& cache, const Rows& other, int dim) {
  DecodeTile tile = decode_tile(cache, other, dim);
  tile.pitch = hopper_pitch(cache.layout.format, dim);
  return tile;
}

// For one tile.
float instructions(const HopperShape& shape) {
  const Type type = shape.variant.specialized;
  const float unpacking = type == Type::kNone ? 2.5f
                          : is_block(type)    ? 2.0f
                          : is_fp8(type)      ? 1
                                              : 0.5f;
  return 220 + float(shape.variant.dim) * (unpacking + 0.08f * float(shape.variant.rows));
}

// Like the greatest, but the others count too as they come closer.
float overlapped(float a, float b, float c) {
  const auto fourth = [](float x) { return x * x * x * x; };
  return sqrtf(sqrtf(fourth(a) + fourth(b) + fourth(c)));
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
    try_small_blocks();
    if (best_.warps) return best_;
    wishes_ = {};
    try_blocks(1);
    return best_;
  }

  float all_bytes() const {
    return float(problem_.batch) * float(tiles_) * float(problem_.kv_heads * shape_.tile_bytes());
  }

 private:
  // With so many on each multiprocessor.
  void try_blocks(int blocks) {
    const int most_ranges = fk::max(blocks * multiprocessors_ / shape_.streams, 1);
    const int most_parts = int(most_ranges / problem_.batch);
    if (most_parts == 0 || (!wishes_.splits && most_ranges % problem_.batch))
      consider(blocks, 0, stream_k_ranges(problem_.batch, most_ranges), Meeting::kCounter);
    if (most_parts == 0) return;

    const int wanted = fk::min(fk::min(value_or(wishes_.splits, most_parts), most_parts),
                               wishes_.splits ? tiles_ : ceil_div(tiles_, kFewestHopperWarps));
    const auto deal = [&](int parts, Meeting meeting) {
      consider(blocks, parts, parts * int(problem_.batch), parts > 1 ? meeting : Meeting::kCounter);
    };
    deal(wanted, Meeting::kCounter);
    if (wanted <= kMostSets || !wishes_.splits) deal(fk::min(wanted, kMostSets), Meeting::kMail);
    int clustered = fk::min(wanted, kMostSets);
    while (clustered > 1 && sure_clusters(blocks, clustered) < problem_.batch * shape_.streams)
      --clustered;
    if (clustered > 1) deal(clustered, Meeting::kCluster);
    if (wishes_.splits) return;
    if (clustered > 3) deal(1 << (bit_width(clustered - 1) - 1), Meeting::kCluster);
    for (int parts = wanted / 2; parts > kMostSets; parts /= 2) deal(parts, Meeting::kCounter);
    if (wanted > 1) deal(1, Meeting::kCounter);
  }

  // One for each request's stream, so that none turns to a second or meets another.
  void try_small_blocks() {
    const int64_t blocks = ceil_div(problem_.batch * shape_.streams, multiprocessors_);
    if (shape_.row_blocks > 1 || blocks <= 2 || blocks > kMostSmallBlocks ||
        blocks * shape_.rows > kMostBlocksPerMultiprocessor * kMostDecodeRows)
      return;
    const HopperLayout larger = best_;
    consider(int(blocks), 1, int(problem_.batch), Meeting::kCounter);
    // Lengths that turn out uneven go by stream-K, which then takes 5% longer; 25% with one warp.
    if (shape_.may_be_uneven && larger.warps &&
        (best_.warps == 1 || best_.total_us > kClearGain * larger.total_us))
      best_ = larger;
  }

  // That run at once, however the card's groups are cut. Each may waste all but one place of a
  // cluster.
  int sure_clusters(int blocks, int size) const {
    const int spare = blocks * multiprocessors_ - kMostGroups * (size - 1);
    return ceil_div(fk::max(spare, 0), fk::min(size, blocks * kLargestGroup - size + 1));
  }

  void consider(int blocks, int parts, int ranges, Meeting meeting) {
    HopperLayout layout{shape_.index, parts, ranges, meeting};
    const int own_tiles = int(ceil_div(problem_.batch * tiles_, ranges));
    if (!fit(blocks, own_tiles, layout) || (meeting == Meeting::kMail && !fits_mail(layout)))
      return;
    const int sharers = parts == 0 || shape_.may_be_uneven ? 1 : parts;
    const bool is_bf16 = problem_.q.layout.format == Type::kBf16;
    if (problem_.max_keys > int64_t{sharers} * layout.warps * longest_sum(is_bf16)) return;
    layout.streaming_us = streaming_us(layout, blocks, own_tiles);
    layout.total_us = layout.streaming_us + overhead_us(layout, blocks);
    if (!best_.warps || layout.total_us < best_.total_us) best_ = layout;
  }

  bool fits_mail(const HopperLayout& layout) const {
    const int inbox = shape_.inbox_bytes(layout);
    return inbox <= layout.warps * shape_.warp_bytes(layout.stages) &&
           uint64_t(problem_.batch) * shape_.streams * layout.owners() * 2 * inbox <=
               partial_bytes(problem_, target_);
  }

  // Takes as many warps as fit and have work, and then stages.
  bool fit(int blocks, int own_tiles, HopperLayout& layout) const {
    const int room = target_.shared_bytes_each(blocks) - shape_.block_bytes(layout);
    layout.stages = fk::clamp(wishes_.stages, 2, kMostHopperStages);
    const int most = fk::min(room / shape_.warp_bytes(layout.stages),
                             shape_.variant.max_threads / kWarpSize / blocks);
    const int warp_bytes =
        fk::min(blocks, ceil_div(layout.ranges * shape_.streams, multiprocessors_)) *
        shape_.tile_bytes();
    // Unpacking blocks takes all the warps that there are.
    const int streaming =
        holds_blocks(shape_.variant.specialized) ? most : kMostBytes / (layout.stages * warp_bytes);
    const int useful =
        fk::max(fk::min(own_tiles, streaming), fk::max(staging_warps(), kFewestHopperWarps));
    layout.warps = fk::min(most, value_or(wishes_.warps, useful));
    // All but one stage go on loading while a block turns from one request to the next.
    const int fewest = problem_.batch >= 4 * layout.ranges ? 3 : 2;
    while (!wishes_.stages && layout.stages < kMostHopperStages &&
           (layout.stages < fewest || layout.warps * layout.stages * warp_bytes < kFewestBytes) &&
           layout.warps * shape_.warp_bytes(layout.stages + 1) <= room)
      ++layout.stages;
    return layout.warps > 0;
  }

  // That could load all of the queries at once.
  int staging_warps() const {
    return fk::min(ceil_div(shape_.rows * shape_.variant.dim, kVec8 * kWarpSize),
                   kMostHopperWarps / 2);
  }

  // On the busiest multiprocessor. Clusters are not spread evenly where there is room for two.
  int resident_blocks(const HopperLayout& layout, int blocks) const {
    const bool is_crowded = blocks > 1 && layout.cluster() > 2;
    return ceil_div(layout.ranges * shape_.streams,
                    multiprocessors_ * (is_crowded ? 85 : 100) / 100);
  }

  // Memory, the busiest multiprocessor or one warp may bound it.
  float streaming_us(const HopperLayout& layout, int blocks, int own_tiles) const {
    const float bytes = float(shape_.tile_bytes()), work = instructions(shape_);
    const float busiest = float(resident_blocks(layout, blocks)) * float(own_tiles);
    const float rounds = float(ceil_div(own_tiles, layout.warps));
    const float drawing = fk::max(busiest * bytes / tuning_.multiprocessor_bytes_per_us,
                                  rounds * tuning_.latency_us / float(layout.stages));
    const float issuing = busiest / tuning_.instructions_per_us,
                waiting = rounds / tuning_.warp_instructions_per_us;
    return overlapped(all_bytes() / tuning_.bytes_per_us, drawing,
                      work * sqrtf(issuing * issuing + waiting * waiting));
  }

  float merging_us(const HopperLayout& layout, int rows, int sets) const {
    return float(ceil_div(rows * shape_.variant.dim / 4, layout.warps * kWarpSize)) *
           (tuning_.merging_us + float(sets) * tuning_.set_us);
  }

  // From the blocks' results to the request's.
  float meeting_us(const HopperLayout& layout) const {
    const float lines = float(shape_.variant.dim) / 128;
    if (layout.meeting == Meeting::kCounter) {
      if (problem_.batch % layout.ranges == 0) return 0;
      const float parts = float(layout.ranges) / float(problem_.batch);
      const float warps = float(layout.warps) * (parts > 2 ? parts - 1 : 1);
      return tuning_.counter_us +
             tuning_.task_us * ceilf(float(shape_.rows) * lines * ceilf(parts / 4) / warps);
    }
    const int owned = ceil_div(shape_.rows, layout.owners());
    const float mailing = tuning_.mail_us + tuning_.letter_us * float(owned * layout.parts) * lines;
    return merging_us(layout, owned, layout.parts) +
           (layout.meeting == Meeting::kMail ? mailing : 0);
  }

  float overhead_us(const HopperLayout& layout, int blocks) const {
    const int resident = resident_blocks(layout, blocks);
    // Parts that share a multiprocessor slow each other down, unless they unpack blocks: sixteen
    // warps do that better as two independent halves.
    const bool unpacks = is_block(shape_.variant.specialized);
    float loss =
        resident > 1 && (unpacks ? layout.cluster() : layout.parts) > 1 ? tuning_.sharing_loss : 0;
    if (unpacks && layout.warps > kMostHopperWarps / 2) loss = tuning_.unpacking_loss;
    const float starting = tuning_.start_us + float(layout.warps * resident) * tuning_.warp_us +
                           (resident > 1 ? tuning_.sharing_us : 0) + loss * layout.streaming_us;
    const float ending =
        merging_us(layout, shape_.rows, layout.warps) +
        float(shape_.variant.rows * shape_.variant.dim) / 1024 * tuning_.publishing_us;
    const float usual = starting + ending + meeting_us(layout);
    if (layout.parts) return usual;
    // Blocks that share a multiprocessor hide one another's turnovers.
    const float turnovers = float(problem_.batch) / float(layout.ranges) / float(blocks * blocks);
    return usual + tuning_.stream_k_us + turnovers * (tuning_.turnover_us + ending);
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

HopperShape::HopperShape(const Pass& pass, int variant_index)
    : index(variant_index), variant(kHopperVariants[index]) {
  const AttentionProblem& problem = pass.problem;
  const int64_t all_rows = problem.group * pass.planned_queries;
  rows = int(fk::min<int64_t>(all_rows, variant.rows));
  row_blocks = int(ceil_div(all_rows, variant.rows));
  streams = problem.kv_heads * row_blocks;
  k = hopper_tile(problem.k, problem.v, variant.dim);
  v = hopper_tile(problem.v, problem.k, variant.dim);
  may_be_uneven = problem.cu_seqlens_q || (problem.batch > 1 && problem.kv_lens);
}

HopperLayout quickest_layout(const Pass& pass, const TunedTarget& target, int widest_variant) {
  const HopperShape widest(pass, widest_variant);
  Search search(pass, target, widest);
  HopperLayout best = search.run();
  if (pass.overrides.tile_rows || search.all_bytes() > kSharedBytes) return best;
  // Those with fewer rows come just before it.
  for (int index = widest_variant; kHopperVariants[index].rows > kFewestDecodeRows;) {
    const HopperShape shape(pass, --index);
    const HopperLayout layout = Search(pass, target, shape).run();
    if (layout.warps && layout.total_us < best.total_us) best = layout;
  }
  return best;
}

}  // namespace fatattn
