// The host side of the MLA kernels on mma.sync and wgmma.
#include "fatkernels/runtime/error.h"
#include "ops/attention/common/kernel.h"
#include "ops/attention/common/split_plan.h"

namespace fatattn {
namespace {

// The rows that choose the kernel. With batch_invariant, they must not depend on the batch.
int64_t deciding_rows(const AttentionProblem& problem, const Target& target, const Pass& pass) {
  if (!target.options.batch_invariant) return problem.heads * pass.split.planned_queries;
  return problem.heads * (pass.is_short ? 1 : kStepQueries);
}

// Plans the split of the keys, and gives the count of blocks.
int64_t plan_blocks(const AttentionProblem& problem, const Target& target, Pass& pass,
                    int block_rows) {
  const int resident = target.device.multiprocessors;
  KeySplit& split = pass.split;
  const MlaTuning& tuning = target.tuning.mla;
  const int row_blocks = int(ceil_div(split.planned_queries * problem.heads, block_rows));
  if (!split_as_asked(problem, target, pass)) {
    // Combining costs more with more rows.
    const int min_tiles = tuning.min_part_keys * fk::max(block_rows / 32, 1) / kTileKeys;
    split_freely(problem, target,
                 {pass.is_short ? fk::max(resident / row_blocks, 1) : 0, tuning.most_splits,
                  min_tiles, tuning.segment_keys / kTileKeys},
                 pass);
  }
  MlaConfig& config = pass.config.emplace<MlaConfig>();
  config.q_rope = rope_of(problem.q, problem.q_rope);
  config.k_rope = rope_of(problem.k, problem.k_rope);
  config.heads = Divisor(problem.heads);
  config.page_size = endless_page_size(problem);
  config.row_blocks = Divisor(row_blocks);
  config.block_rows = block_rows;
  config.prefetch_keys = tuning.prefetch_keys;
  const int64_t blocks = (split.is_stream_k ? 1 : problem.batch) * split.parts.value() * row_blocks;
  split.is_one_wave = blocks <= resident;
  return blocks;
}

const char* mma_refusal(const AttentionProblem& problem, const Target& target, const Pass& pass) {
  if (const char* refusal = latent_refusal(problem)) return refusal;
  const double blocks = double(problem.batch) *
                        (double(pass.split.planned_queries) * problem.heads / 16 + 1) *
                        fk::max(target.options.splits, 64);
  return problem.fits_32_bits() && blocks < 0x1p31 ? nullptr : kCounterRefusal;
}

void configure_mma(const AttentionProblem& problem, const Target& target, Pass& pass) {
  const int64_t rows = fk::min<int64_t>(deciding_rows(problem, target, pass),
                                        value_or(pass.overrides.tile_rows, INT32_MAX));
  const int teams = rows <= 32 ? 1 : kMlaTeams;
  const auto shared_bytes = [&](const MlaVariant& variant, int stages) {
    return kMlaMmaHeaderBytes + teams * mla_exchange_bytes(variant.team_rows, variant.keys) +
           stages * variant.keys * kLatentRowBytes;
  };
  const int index = rows > 16                                                              ? 2
                    : shared_bytes(kMlaMmaVariants[0], 3) <= target.shared_bytes_per_block ? 0
                                                                                           : 1;
  const MlaVariant& variant = kMlaMmaVariants[index];
  int stages =
      fk::clamp(value_or(pass.overrides.stages, target.tuning.mla.pipeline_keys / variant.keys), 3,
                kMostMlaStages);
  while (shared_bytes(variant, stages) > target.shared_bytes_per_block) --stages;
  const int64_t blocks = plan_blocks(problem, target, pass, teams * variant.team_rows);
  std::get<MlaConfig>(pass.config).stages = stages;
  pass.launch = {Group::mla_mma, 2 * index + (problem.q.layout.format == Type::kBf16), blocks,
                 kMlaTeams * kMlaTeamWarps * kWarpSize, shared_bytes(variant, stages)};
}

std::string mma_name(int kernel) {
  const MlaVariant& variant = kMlaMmaVariants[kernel / 2];
  return concat("r", variant.team_rows, "_n", variant.keys, kernel % 2 ? "_bf16" : "_fp16");
}

const char* wgmma_refusal(const AttentionProblem& problem, const Target& target, const Pass& pass) {
  if (const char* refusal = mma_refusal(problem, target, pass)) return refusal;
  const bool is_few = deciding_rows(problem, target, pass) <= target.tuning.mla.mma_rows &&
                      target.allows(Tier::kMma) && pass.overrides.tier != Tier::kWgmma;
  return is_few ? "so few rows are quicker on mma.sync" : nullptr;
}

void configure_wgmma(const AttentionProblem& problem, const Target& target, Pass& pass) {
  const int64_t blocks = plan_blocks(problem, target, pass, kMlaWgmmaRows);
  MlaConfig& config = std::get<MlaConfig>(pass.config);
  config.uses_tma = problem.page_size % kMlaBoxKeys == 0 && suits_tma(problem, problem.k) &&
                    suits_tma(problem, config.k_rope) &&
                    !problem.k.outer_stride == !config.k_rope.outer_stride;
  pass.launch = {Group::mla_wgmma, problem.q.layout.format == Type::kBf16, blocks, kMlaWgmmaThreads,
                 kMlaWgmmaHeaderBytes + kMlaWgmmaStages * kMlaWgmmaKeys * kLatentRowBytes};
}

std::string wgmma_name(int variant) { return variant ? "bf16" : "fp16"; }

}  // namespace

Rows rope_of(Rows joined, const Rows& rope) {
  if (rope) return rope;
  // As a number, because a query may give null.
  joined.data = reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(joined.data) + 2 * kLatentDim);
  joined.layout.channels = kRopeDim;
  return joined;
}

const char* latent_refusal(const AttentionProblem& problem) {
  const Type type = problem.q.layout.format;
  if (type == Type::kF32 || problem.k.layout.format != type)
    return "it needs q and the cache both fp16 or both bf16";
  if (problem.value_dim() != kLatentDim ||
      problem.dim() + problem.rope_dim() != kLatentDim + kRopeDim ||
      (problem.q_rope && problem.dim() != kLatentDim)) {
    return "it needs 512 latent channels, which are the values, and 64 rope channels";
  }
  for (const Rows* rows : {&problem.q, &problem.k, &problem.q_rope, &problem.k_rope}) {
    if (*rows && rows->layout.alignment < 16)
      return "it needs rows that are contiguous and 16-byte aligned";
  }
  return nullptr;
}

const Candidate kMlaWgmma{Group::mla_wgmma, Tier::kWgmma, wgmma_refusal, configure_wgmma,
                          wgmma_name};
const Candidate kMlaMma{Group::mla_mma, Tier::kMma, mma_refusal, configure_mma, mma_name};

}  // namespace fatattn
