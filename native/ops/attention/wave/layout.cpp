#include "ops/attention/wave/layout.h"

#include "ops/attention/common/l2_policy.h"
#include "ops/attention/common/split_plan.h"
#include "ops/attention/kernels.h"
#include "ops/attention/tuning.h"
#include "ops/attention/wave/tuning.h"

namespace fatattn {
namespace {

int64_t keys_of(const Pass& pass) {
  return most_tiles(pass.problem, pass.planned_queries) * kTileKeys;
}

float reading_us(const Pass& pass, const TunedTarget& target) {
  const AttentionProblem& problem = pass.problem;
  const int channels =
      problem.is_latent ? kLatentDim + kRopeDim : problem.dim() + problem.value_dim();
  return float(problem.batch * keys_of(pass)) * float(problem.kv_heads) * float(2 * channels) /
         hopper_bytes_per_us(target);
}

WaveLayout layout_with(const Pass& pass, const TunedTarget& target, const WaveVariant& variant,
                       int index, int groups) {
  const AttentionProblem& problem = pass.problem;
  const int64_t rows = pass.planned_queries * problem.group;
  WaveLayout layout{};
  layout.variant = &variant;
  layout.index = index;
  layout.groups = groups;
  layout.row_blocks = int(ceil_div(rows, layout.block_rows()));
  layout.slot_rows = int(fk::min<int64_t>(pass.max_queries * problem.group, layout.block_rows()));
  layout.ranges = fk::min(target.device.multiprocessors / layout.row_blocks / problem.kv_heads,
                          kMostWaveRanges);
  // Groups that take turns to load leave two stages alone.
  const int spare = groups * kWarpgroupThreads == variant.threads ? 2 : heads_share_lines(problem);
  layout.stages =
      fk::min(kLoadingStages + spare,
              (target.shared_bytes_each(1) - layout.stages_offset()) / variant.stage_bytes());
  return layout;
}

bool fits(const Pass& pass, const TunedTarget& target, const WaveLayout& layout) {
  const AttentionProblem& problem = pass.problem;
  // With a range to spare for each request, a long one among short ones still gets half the card.
  const bool may_be_uneven = problem.has_varying_lengths() && problem.batch > 1;
  if (layout.ranges < problem.batch * (1 + may_be_uneven)) return false;
  const uint64_t slots = layout.ranges * layout.row_blocks * problem.kv_heads;
  if (slots * layout.slot_bytes() + kSlotAlignment > partial_bytes(problem, target)) return false;
  // No block of decode_wgmma may have more keys than longest_sum; see count_parts.
  const bool may_be_whole = pass.max_queries > pass.planned_queries;
  const int64_t parts = may_be_whole ? 1 : fk::max<int64_t>(layout.ranges / problem.batch - 1, 1);
  return problem.is_latent ||
         problem.max_keys <= parts * longest_sum(problem.q.layout.format == Type::kBf16);
}

float time_of(const Pass& pass, const TunedTarget& target, const WaveLayout& layout) {
  const AttentionProblem& problem = pass.problem;
  const WaveVariant& variant = *layout.variant;
  const WaveCosts& costs = problem.is_latent ? kLatentWaveCosts : kWaveCosts[layout.index];
  const int64_t keys = keys_of(pass);
  const int64_t parts =
      fk::min(layout.ranges / problem.batch, 1 + keys / (kTilesPerPart * variant.keys));
  const float reading =
      reading_us(pass, target) * (heads_share_lines(problem) ? kSharingSlowdown : 1);
  const float computing =
      float(ceil_div(keys, parts * variant.keys)) * costs.tile_us[layout.groups - 1];
  const int64_t rows = fk::min<int64_t>(pass.planned_queries * problem.group, layout.block_rows());
  return costs.fixed_us + kCellUs * float(rows * variant.row_cells()) + fk::max(reading, computing);
}

}  // namespace

WaveLayout quickest_wave(const Pass& pass, const TunedTarget& target) {
  const AttentionProblem& problem = pass.problem;
  int index = 0;
  while (!problem.is_latent &&
         kWaveVariants[index].dim < fk::max(problem.dim(), problem.value_dim()))
    ++index;
  const WaveVariant& variant = problem.is_latent ? kLatentWave : kWaveVariants[index];
  const int64_t useful = ceil_div(pass.planned_queries * problem.group, variant.group_rows);
  WaveLayout best{};
  for (int groups = 1; groups <= fk::min<int64_t>(variant.groups, useful); ++groups) {
    WaveLayout layout = layout_with(pass, target, variant, index, groups);
    if (!fits(pass, target, layout)) continue;
    layout.us = time_of(pass, target, layout);
    if (!best.variant || layout.us < best.us) best = layout;
  }
  return best;
}

float us_without_wave(const Pass& pass, const TunedTarget& target) {
  const AttentionProblem& problem = pass.problem;
  if (problem.is_latent) {
    const int64_t rows = pass.planned_queries * problem.heads;
    if (rows <= kLatentWave.group_rows) return kInfinity;
    const float keys = float(problem.batch * keys_of(pass) * ceil_div(rows, 64));
    return kCutLatentUs + kCutLatentKeyUs * keys / float(target.device.multiprocessors);
  }
  if (!target.allows(Tier::kMma)) return kInfinity;  // its own tier is forced
  const bool cuts = float(keys_of(pass)) > kHopperPrefill.whole_keys;
  float quickest = hopper_prefill_us(problem, target) * (cuts ? kCutPrefillSlowdown : 1);
  Pass step = pass;
  step.is_short = true;
  quickest = fk::min(quickest, hopper_decode_us(step, target));
  if (!heads_share_lines(problem)) return quickest;
  return fk::max(quickest, kOthersFixedUs + kOthersSharingSlowdown * reading_us(pass, target));
}

}  // namespace fatattn
