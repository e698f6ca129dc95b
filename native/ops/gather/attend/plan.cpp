// The host side of the gathering kernels.
#include <algorithm>

#include "ops/gather/attend/params.h"
#include "ops/gather/attend/tuning.h"
#include "ops/gather/kernels.h"

namespace fatattn {
namespace {

constexpr int kWidestGang = 8;
constexpr int kSimtBlocksPerMultiprocessor = 2;

// What one kernel's blocks are like.
struct Blocks {
  int rows, grain;
  int resident;
  LineCosts costs;
  int cluster_gain_keys = 0;  // that a block reads in the time that a cluster saves; none without
};

bool has_like_requests(const GatherProblem& problem) {
  return !problem.cu_seqlens_q || problem.packed_queries == problem.batch * problem.likely_queries;
}

// That share their keys. With batch_invariant, they must not depend on the batch.
int64_t usual_rows(const GatherProblem& problem, const TunedTarget& target) {
  if (problem.has_lists || target.options.batch_invariant) return problem.heads;
  return int64_t{problem.tokens()} * problem.heads / fk::max<int64_t>(problem.batch, 1);
}

bool parks_on_mma(const GatherProblem& problem) {
  return problem.most_keys() > longest_sum(problem.q.layout.format == Type::kBf16);
}

// A cluster lies within one group of multiprocessors, so large ones cannot fill a card.
int largest_cluster(int units, int parts, int multiprocessors) {
  int cluster = 1 << (bit_width(fk::min(parts, 2 * kPortableCluster)) - 1);
  if (cluster > kPortableCluster &&
      (multiprocessors < 100 || units * cluster > 0.72 * multiprocessors))
    cluster /= 2;
  while (cluster > 2 && units * cluster > 0.85 * multiprocessors) cluster /= 2;
  return cluster;
}

// All units cost the same, as far as the host knows. They are dealt whole, or each is cut evenly,
// or the line is: whichever ends first.
void plan_listed(const GatherProblem& problem, const Options& options, int most_gangs,
                 const Blocks& blocks, GatherConfig& config) {
  const LineCosts& costs = blocks.costs;
  const int units = problem.tokens() * config.units_per_query.value(), keys = problem.most_keys();
  const int most_parts = options.batch_invariant ? 1
                         : options.splits        ? options.splits
                                                 : fk::max(keys / costs.least_keys, 1);
  const int parts = fk::clamp(most_gangs / units, 1, most_parts);
  const double whole = keys + costs.overhead_keys, merging = costs.overhead_keys;
  const double even = parts > 1 ? double(keys) / parts + costs.overhead_keys + merging
                                : whole * ceil_div(units, most_gangs);
  const double by_line = whole * units / most_gangs + costs.overhead_keys + merging;
  config.plan.gangs = fk::min(units * parts, most_gangs);
  config.listed.units = units;
  config.even_parts = Divisor(parts);
  config.has_even_parts = units <= most_gangs;
  const bool cuts_line =
      parts < most_parts && !options.splits && by_line < even && units <= 16 * most_gangs;
  const int cluster = largest_cluster(units, parts, most_gangs);
  if (blocks.cluster_gain_keys && cluster > 1 && config.gang_size.value() == 1 &&
      !parks_on_mma(problem) &&
      double(keys) / cluster + costs.overhead_keys + merging - blocks.cluster_gain_keys <
          (cuts_line ? by_line : even)) {
    config.cluster = cluster;
    config.even_parts = Divisor(cluster);
    config.plan.gangs = units * cluster;
    return;
  }
  if (!cuts_line) return;
  constexpr int kFiner = 16;  // for the snap
  config.plan.gangs = most_gangs;
  config.has_even_parts = false;
  config.listed.cost = kFiner * most_gangs;
  config.listed_line = {kFiner * units, int(int64_t{config.listed.cost} * costs.snap_keys / keys)};
}

void plan_dense(const GatherProblem& problem, const Options& options, int most_gangs,
                LineCosts costs, GatherConfig& config) {
  const int unit_rows = config.unit_rows.value();
  const bool are_alike = has_like_requests(problem);
  const int64_t most_units = problem.batch + int64_t{problem.tokens()} * problem.heads / unit_rows;
  const int64_t units =
      are_alike ? problem.batch * ceil_div(problem.likely_queries * problem.heads, unit_rows)
                : most_units;
  const int most_parts = options.batch_invariant ? 1 : options.splits;
  if (most_parts) {
    most_gangs = int(fk::clamp<int64_t>(units * most_parts, 1, most_gangs));
    costs = {costs.overhead_keys, 0, most_parts == 1 ? -1 : 0};
  } else {
    const int64_t useful = units * fk::max<int64_t>(problem.max_keys / costs.least_keys, 1);
    most_gangs = int(fk::clamp<int64_t>(useful, 1, most_gangs));
    if (are_alike) most_gangs = even_gangs(units, most_gangs, 0.95);
  }
  config.plan = plan_line(most_gangs, double(most_units), problem.max_keys, costs);
}

// Gives the count of blocks.
int plan_parts(const GatherProblem& problem, const TunedTarget& target, Blocks blocks, Plan& plan) {
  GatherConfig& config = plan.emplace<GatherConfig>();
  const bool takes_drafts = !problem.has_lists && has_like_requests(problem);
  const int64_t row_blocks =
      ceil_div(problem.heads * (takes_drafts ? fk::max<int64_t>(problem.likely_queries, 1) : 1),
               blocks.rows);
  const int64_t units = ceil_div(row_blocks, fk::min(kWidestGang, blocks.resident));
  // A long prompt has many units, and gangs of two waste no place on the card.
  const int gang_size = units > 4 ? fk::min(2, blocks.resident) : int(ceil_div(row_blocks, units));
  config.gang_size = Divisor(gang_size);
  config.unit_rows = Divisor(gang_size * blocks.rows);
  config.block_rows = blocks.rows;
  config.grain = Divisor(blocks.grain);
  config.row_strips = Divisor(ceil_div(problem.value_dim(), 128));
  config.early[0] = EarlyInput::of(problem.q, problem.batch, problem.max_queries, problem.heads);
  if (problem.page_table)
    config.early[1] =
        EarlyInput::of(problem.page_table,
                       problem.max_keys / fk::max<int64_t>(problem.page_size, 1), problem.batch);
  for (int list = 0; list < 2 && problem.has_lists; ++list) {
    const KeySource& source = problem.sources[list];
    const Rows entries{const_cast<char*>(source.entries),
                       source.request_stride,
                       source.token_stride,
                       source.entry_stride,
                       {}};
    if (source.top)
      config.early[1 + list] =
          EarlyInput::of(entries, problem.batch, problem.max_queries, source.top);
  }
  config.cluster = 1;
  config.slots = kParkingSlot;
  config.reads_once = problem.likely_queries == 1 && row_blocks == 1 &&
                      (!problem.has_lists || problem.tokens() <= 512);
  if (problem.has_lists) {
    config.units_per_query = Divisor(int(ceil_div(row_blocks, gang_size)));
    plan_listed(problem, target.options, blocks.resident / gang_size, blocks, config);
  } else {
    plan_dense(problem, target.options, blocks.resident / gang_size, blocks.costs, config);
  }
  return config.plan.gangs * gang_size;
}

bool cuts_units(const GatherProblem& problem, const GatherConfig& config) {
  return problem.has_lists ? config.listed.cost > 0 || config.even_parts.value() > 1
                           : config.plan.snap != Line::kNeverCut;
}

void add_launches(const GatherProblem& problem, const Launch& main, Plan& plan) {
  plan.add_main(main);
  const GatherConfig& config = plan.get<GatherConfig>();
  if ((!cuts_units(problem, config) || config.cluster > 1) && !problem.zeroes_padding) return;
  plan.add({.group = Group::mla_gather_simt,
            .variant = kGatherMergeVariant,
            .grid = {main.grid.x, ceil_div(config.block_rows, kGatherMergeRows)},
            .threads = kGatherMergeThreads,
            .pdl = true});
}

int64_t cut_part_bytes(int64_t blocks) { return round_up(blocks * int64_t{sizeof(CutParts)}, 256); }

void launch_gather(const GatherProblem& problem, const Plan& plan, void* workspace,
                   gpu::Stream& stream) {
  const GatherParams params{
      problem, plan.get<GatherConfig>(), static_cast<CutParts*>(workspace),
      reinterpret_cast<float*>(static_cast<char*>(workspace) + cut_part_bytes(plan.main().grid.x))};
  for (const Launch& launch : plan.launches()) stream.launch(launch, &params);
}

void plan_simt(const GatherProblem& problem, const TunedTarget& target, Plan& plan) {
  const int blocks = plan_parts(problem, target,
                                {kGatherSimtRows, kGatherSimtKeys,
                                 kSimtBlocksPerMultiprocessor * target.device.multiprocessors,
                                 target.tuning(kGatherTuning).on_simt},
                                plan);
  add_launches(problem,
               {.group = Group::mla_gather_simt,
                .variant = kGatherSimtVariant,
                .grid = {blocks},
                .threads = kGatherSimtRows * kWarpSize,
                .pdl = true},
               plan);
}

// As a variant names it.
Type variant_format(const GatherProblem& problem) {
  return is_float(problem.pool().format) ? Type::kBf16 : problem.pool().format;
}

const char* mma_refusal(const GatherProblem& problem, const TunedTarget&) {
  const LatentPool& pool = problem.pool();
  const Type type = problem.q.layout.format;
  if (type == Type::kF32 || (is_float(pool.format) && pool.format != type))
    return "it needs q in fp16 or bf16, and a cache of the same type or of fp8";
  const int rope = pool.channels - kLatentDim;
  if (problem.value_dim() != kLatentDim || (rope != 0 && rope != kRopeDim) ||
      (problem.q_rope && problem.dim() != kLatentDim))
    return "it needs 512 latent channels, which are the values, and 64 rope channels or none";
  if (!pool.is_aligned || !problem.sources[1].pool.is_aligned || problem.q.layout.alignment < 16 ||
      (problem.q_rope && problem.q_rope.layout.alignment < 16))
    return "it needs rows that are contiguous and 16-byte aligned";
  return nullptr;
}

void plan_mma(const GatherProblem& problem, const TunedTarget& target, Plan& plan) {
  const GatherTuning& tuning = target.tuning(kGatherTuning);
  const Type format = variant_format(problem);
  const int multiprocessors = target.device.multiprocessors;
  const auto bytes = [&](int teams) {
    return kGatherMmaHeaderBytes + teams * gather_team_bytes(format);
  };
  int teams = kMostGatherTeams, each = 1;
  while (bytes(teams) > target.shared_bytes_per_block) --teams;
  // With many units, teams do better apart: one then fills the time in which another turns.
  const int64_t units = int64_t{problem.tokens()} * problem.heads / kGatherMmaRows;
  if (units >= 2 * teams * multiprocessors && !target.options.batch_invariant &&
      bytes(1) <= target.shared_bytes_each(teams))
    std::swap(teams, each);

  const bool has_clusters = target.sm >= 90 && target.image(Group::mla_gather_cluster) &&
                            each == 1 &&
                            bytes(teams) + kGatherInboxBytes <= target.shared_bytes_per_block;
  const int blocks = plan_parts(problem, target,
                                {kGatherMmaRows, kGatherMmaKeys, each * multiprocessors,
                                 tuning.on_mma, has_clusters ? tuning.cluster_gain_keys : 0},
                                plan);
  const int cluster = plan.get<GatherConfig>().cluster;
  if (parks_on_mma(problem)) plan.get<GatherConfig>().slots = kParkingSlot + 2;
  const int index = int(std::ranges::find(kGatherFormats, format) - kGatherFormats);
  add_launches(problem,
               {.group = cluster > 1 ? Group::mla_gather_cluster : Group::mla_gather_mma,
                .variant = 2 * index + (problem.q.layout.format == Type::kBf16),
                .grid = {blocks},
                .threads = teams * kGatherTeamThreads,
                .shared_bytes = bytes(teams) + (cluster > 1 ? kGatherInboxBytes : 0),
                .cluster = cluster,
                .pdl = true},
               plan);
}

std::string short_name(Type fp8_format) { return name_of(fp8_format) + sizeof("fp8"); }

std::string mma_name(int variant) {
  const Type format = kGatherFormats[variant / 2];
  return concat(is_float(format) ? "" : short_name(format) + "_", variant % 2 ? "bf16" : "fp16");
}

template <bool kIsFp8>
const char* wgmma_refusal(const GatherProblem& problem, const TunedTarget& target) {
  if (is_float(problem.pool().format) == kIsFp8)
    return kIsFp8 ? "it is for fp8 caches" : "it is for bf16 caches";
  if (const char* refusal = mma_refusal(problem, target)) return refusal;
  if (problem.q.layout.format != Type::kBf16) return "it needs q in bf16";
  if (problem.most_keys() > kMostGatherWgmmaKeys)
    return "it takes up to 1,572,864 keys for a query";
  const bool is_few = usual_rows(problem, target) <= target.tuning(kGatherTuning).mma_rows;
  return is_few && target.allows(Tier::kMma) ? "so few rows are quicker on mma.sync" : nullptr;
}

void plan_wgmma(const GatherProblem& problem, const TunedTarget& target, int tile_keys, Launch main,
                Plan& plan) {
  main.grid.x = plan_parts(problem, target,
                           {kGatherWgmmaRows, tile_keys, target.device.multiprocessors,
                            target.tuning(kGatherTuning).on_wgmma},
                           plan);
  add_launches(problem, main, plan);
}

bool has_rope(const GatherProblem& problem) { return problem.pool().channels > kLatentDim; }

void plan_bf16(const GatherProblem& problem, const TunedTarget& target, Plan& plan) {
  plan_wgmma(problem, target, kGatherBf16Keys,
             {.group = Group::mla_gather_bf16_wgmma,
              .variant = has_rope(problem),
              .grid = {},
              .threads = kGatherBf16Threads,
              .shared_bytes = kGatherBf16HeaderBytes + kGatherBf16Stages * kGatherBf16StageBytes,
              .pdl = true},
             plan);
}

void plan_fp8(const GatherProblem& problem, const TunedTarget& target, Plan& plan) {
  const auto* variant = std::ranges::find_if(kGatherFp8Variants, [&](GatherFp8Variant each) {
    return each.format == problem.pool().format && each.has_rope == has_rope(problem);
  });
  plan_wgmma(problem, target, kGatherFp8Keys,
             {.group = Group::mla_gather_fp8_wgmma,
              .variant = int(variant - kGatherFp8Variants),
              .grid = {},
              .threads = kGatherFp8Threads,
              .shared_bytes = fp8_shared_bytes(variant->format),
              .pdl = true},
             plan);
}

std::string bf16_name(int has_rope) { return has_rope ? "d576" : "d512"; }

std::string fp8_name(int index) {
  const auto [format, has_rope] = kGatherFp8Variants[index];
  return format == Type::kE4m3 ? concat("e4m3_", bf16_name(has_rope)) : short_name(format);
}

}  // namespace

uint64_t workspace_bound(const GatherProblem& problem, const TunedTarget& target) {
  constexpr int kRecords = std::max({kMostGatherTeams * kGatherMmaRows * (kParkingSlot + 2),
                                     kGatherWgmmaRows * kParkingSlot});  // for each multiprocessor
  const int multiprocessors = target.device.multiprocessors;
  return cut_part_bytes(kMostGatherTeams * multiprocessors) +
         sizeof(float) * record_floats(problem.value_dim()) * kRecords * multiprocessors;
}

std::string plan_lines(const GatherProblem& problem, const Plan& plan) {
  const GatherConfig& config = plan.get<GatherConfig>();
  return concat("  keys:    ",
                !cuts_units(problem, config) ? "not split"
                : config.has_even_parts
                    ? concat("cut into ", config.even_parts.value(), " parts per query")
                    : concat("shared out over ", config.plan.gangs, " parts"),
                "\n");
}

extern const GatherKernel kGatherFp8Wgmma{
    .group = Group::mla_gather_fp8_wgmma,
    .tier = Tier::kWgmma,
    .features = kGatherFeatures & ~kHasMaxScores,
    .refusal = wgmma_refusal<true>,
    .plan = plan_fp8,
    .launch = launch_gather,
    .variant_name = fp8_name,
};

extern const GatherKernel kGatherBf16Wgmma{
    .group = Group::mla_gather_bf16_wgmma,
    .tier = Tier::kWgmma,
    .features = kGatherFeatures,
    .refusal = wgmma_refusal<false>,
    .plan = plan_bf16,
    .launch = launch_gather,
    .variant_name = bf16_name,
};

extern const GatherKernel kGatherMma{
    .group = Group::mla_gather_mma,
    .tier = Tier::kMma,
    .min_sm = 80,
    .features = kGatherFeatures,
    .refusal = mma_refusal,
    .plan = plan_mma,
    .launch = launch_gather,
    .variant_name = mma_name,
};

extern const GatherKernel kGatherSimt{
    .group = Group::mla_gather_simt,
    .tier = Tier::kSimt,
    .features = kGatherFeatures,
    .plan = plan_simt,
    .launch = launch_gather,
};

}  // namespace fatattn
