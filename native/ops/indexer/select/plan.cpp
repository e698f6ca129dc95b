// The host side of the kernels of select_keys.
#include "ops/indexer/kernels.h"
#include "ops/indexer/select/params.h"

namespace fatattn {
namespace {

constexpr int kSimtScorersPerMultiprocessor = 8;
constexpr int kLeastChosenSpan = 4096;  // of a block in a cluster

// In the sixteenths of a query's keys that a line's units are charged.
constexpr LineCosts kScoreCosts{.overhead_keys = 512, .least_keys = 80, .snap_keys = 40};

int64_t score_row_bytes(const IndexerProblem& problem) {
  return 4 * int64_t{round_up(fk::max(problem.max_keys, 1), kScoreRun)};
}

void plan_slabs(const IndexerProblem& problem, const TunedTarget& target, Launch scoring,
                int resident, int most_queries, int chunks, Plan& plan) {
  IndexerConfig& config = plan.emplace<IndexerConfig>();
  const int multiprocessors = target.device.multiprocessors;
  config.pitch = int32_t(score_row_bytes(problem) / 4);
  config.slab_rows =
      int32_t(fk::min<int64_t>(kMostScoreBytes / score_row_bytes(problem), problem.rows));
  // Whole waves of choosing blocks.
  if (config.slab_rows < problem.rows && config.slab_rows > 2 * multiprocessors)
    config.slab_rows -= config.slab_rows % (2 * multiprocessors);
  config.unit_queries = fk::clamp(problem.max_queries, 1, most_queries);
  config.units = Divisor(config.unit_queries);
  config.grain = Divisor(kScoreGrain);
  config.chunks = chunks;
  config.reads_once = problem.likely_queries <= config.unit_queries;
  config.cluster = 1;
  // Spans are as long as registers hold, unless that would leave the card idle.
  config.span = kChooseRoundKeys;
  while (config.span > kLeastChosenSpan &&
         2 * int64_t{config.slab_rows} * ceil_div(problem.max_keys, config.span) <= multiprocessors)
    config.span /= 2;
  const bool has_clusters = target.sm >= 90 && target.image(Group::indexer_simt)->sm >= 90;
  while (has_clusters && config.cluster < kMostChoosers &&
         config.cluster * config.span < problem.max_keys)
    config.cluster *= 2;

  config.early[0] = EarlyInput::of(problem.lengths, problem.max_queries, problem.batch);
  config.early[1] = EarlyInput::of(problem.page_table, problem.max_keys / problem.page_size.value(),
                                   problem.batch);
  config.early[2] = EarlyInput::of(problem.q, problem.batch, problem.max_queries, problem.heads);
  config.early[3] =
      EarlyInput::of(problem.weights, problem.batch, problem.max_queries, problem.heads);

  const int64_t useful =
      int64_t{config.slab_rows} * fk::max(ceil_div(problem.max_keys, 4 * kScoreGrain), 1);
  int blocks = int(fk::min<int64_t>(useful, resident));
  if (problem.max_queries <= config.unit_queries && config.slab_rows == problem.rows)
    blocks = even_gangs(problem.batch, blocks, 0.95);
  config.plan = plan_line(blocks, config.slab_rows, problem.max_keys, kScoreCosts);
  scoring.grid = {blocks};
  scoring.pdl = true;
  plan.add_main(scoring);
  plan.add({.group = Group::indexer_simt,
            .variant = kChooseVariant,
            .grid = {int64_t{config.slab_rows} * config.cluster},
            .threads = kChooseThreads,
            .cluster = config.cluster,
            .pdl = true});
}

void launch_slabs(const IndexerProblem& problem, const Plan& plan, void* workspace,
                  gpu::Stream& stream) {
  IndexerParams params{problem, plan.get<IndexerConfig>(), 0, 0, static_cast<uint32_t*>(workspace)};
  Launch choosing = plan.launches()[1];
  for (; params.first_row < problem.rows; params.first_row += params.rows) {
    params.rows = fk::min(problem.rows - params.first_row, params.config.slab_rows);
    choosing.grid.x = int64_t{params.rows} * choosing.cluster;
    stream.launch(plan.main(), &params);
    stream.launch(choosing, &params);
  }
}

void plan_simt_scores(const IndexerProblem& problem, const TunedTarget& target, Plan& plan) {
  plan_slabs(problem, target,
             {.group = Group::indexer_simt,
              .variant = kScoreSimtVariant,
              .grid = {},
              .threads = kScoreSimtThreads},
             kSimtScorersPerMultiprocessor * target.device.multiprocessors, 1, 0, plan);
}

const char* tensor_core_refusal(const IndexerProblem& problem, const TunedTarget&) {
  if (problem.heads > 128) return "it takes up to 128 heads";
  return problem.pool.is_aligned && problem.q.layout.alignment >= 16
             ? nullptr
             : "it needs pages and rows of q that are contiguous and 16-byte aligned";
}

template <Group kGroup, int kColumnBytes, int kMostWarps>
void plan_on_tensor_cores(const IndexerProblem& problem, const TunedTarget& target, Plan& plan) {
  const int variant = problem.heads > kChunkHeads[0];
  const int chunks = fk::max(ceil_div(problem.heads, kChunkHeads[variant]), 1);
  const int query_columns = chunks * kChunkHeads[variant];
  const int warps = target.shared_bytes_per_block > 128 << 10 ? kMostWarps : kFewestScoreWarps;
  const int fixed_bytes = kScoreHeaderBytes + warps * kScoreStages * kScoreStageBytes;
  const int columns =
      fk::min((target.shared_bytes_per_block - fixed_bytes) / kColumnBytes, kMostScoreColumns);
  const int queries = fk::clamp(problem.max_queries, 1, columns / query_columns);
  plan_slabs(problem, target,
             {.group = kGroup,
              .variant = variant,
              .grid = {},
              .threads = warps * kWarpSize,
              .shared_bytes = fixed_bytes + queries * query_columns * kColumnBytes},
             target.device.multiprocessors, queries, chunks, plan);
}

std::string chunk_name(int variant) { return concat("h", kChunkHeads[variant]); }

}  // namespace

uint64_t workspace_bound(const IndexerProblem& problem, const TunedTarget&) {
  return fk::min(problem.rows * score_row_bytes(problem), kMostScoreBytes);
}

std::string plan_lines(const IndexerProblem& problem, const Plan& plan) {
  const IndexerConfig& config = plan.get<IndexerConfig>();
  return concat("  scores:  in ", ceil_div(problem.rows, config.slab_rows), " slab(s) of ",
                config.slab_rows, " queries, each with both launches\n");
}

extern const IndexerKernel kIndexerWgmma{
    .group = Group::indexer_wgmma,
    .tier = Tier::kWgmma,
    .refusal = tensor_core_refusal,
    .plan = plan_on_tensor_cores<Group::indexer_wgmma, kIndexDim, kScoreWgmmaWarps>,
    .launch = launch_slabs,
    .variant_name = chunk_name,
};

extern const IndexerKernel kIndexerMma{
    .group = Group::indexer_mma,
    .tier = Tier::kMma,
    .min_sm = 80,
    .refusal = tensor_core_refusal,
    .plan = plan_on_tensor_cores<Group::indexer_mma, 2 * kIndexDim, kScoreMmaWarps>,
    .launch = launch_slabs,
    .variant_name = chunk_name,
};

extern const IndexerKernel kIndexerSimt{
    .group = Group::indexer_simt,
    .tier = Tier::kSimt,
    .plan = plan_simt_scores,
    .launch = launch_slabs,
};

}  // namespace fatattn
