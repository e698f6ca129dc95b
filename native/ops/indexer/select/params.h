// What the host tells the kernels of select_keys.
//
// Rows go in slabs whose scores fit the workspace. One kernel scores a slab, and stores each
// score's rank_of; a unit of its line is some queries of a request. A second kernel chooses.
#pragma once

#include "common/line.h"
#include "common/prefetch.h"
#include "ops/indexer/problem.h"

namespace fatattn {

constexpr int64_t kMostScoreBytes = 128 << 20;
constexpr int kScoreGrain = 64;  // keys

// Scores are stored in runs, in which a warp's lanes can read 32 neighbours each, sector by sector.
constexpr int kScoreRun = 32 * kWarpSize;
FK_HD constexpr uint32_t place_of_score(uint32_t key) {
  return key / kScoreRun * kScoreRun + key % 32 / 8 * (kScoreRun / 4) + key % kScoreRun / 32 * 8 +
         key % 8;
}

struct IndexerConfig {
  LinePlan plan;
  int32_t slab_rows, pitch;  // of the scores
  int32_t unit_queries;
  Divisor units, grain;  // by unit_queries and kScoreGrain
  int32_t chunks;        // of heads, in a query
  int32_t cluster;       // the blocks that may choose for one row
  int32_t span;          // the keys for which it is worth another
  bool reads_once;
  EarlyInput early[4];
};

struct IndexerParams {
  IndexerProblem problem;
  IndexerConfig config;
  int32_t first_row, rows;  // of the slab
  uint32_t* scores;

  FK_HD uint32_t* scores_of(int32_t row) const {
    return scores + int64_t{row - first_row} * config.pitch;
  }
};

enum IndexerSimtVariant { kScoreSimtVariant, kChooseVariant };
constexpr int kScoreSimtThreads = 128, kChooseThreads = 512;
constexpr int kChooseRoundKeys = 32 * kChooseThreads, kMostChoosers = 8;

// On tensor cores, keys are the rows of a product, and a chunk of heads is its columns. A variant
// is the chunk's size. Each warp copies its own keys.
constexpr int kChunkHeads[] = {32, 64};
constexpr int kMostScoreColumns = 512;
constexpr int kScoreWgmmaWarps = 16, kScoreMmaWarps = 12, kFewestScoreWarps = 8;
constexpr int kScoreWarpKeys = 16, kScoreStages = 3;
constexpr int kScoreStageBytes =
    round_up(kScoreWarpKeys * packed_format(Type::kDsIndex).bytes(), 128);
constexpr int kScoreHeaderBytes = 1024 + 4 * kMostScoreColumns;  // pieces, and weights

}  // namespace fatattn
