// What the host tells the MLA kernels. They take 512 latent channels, which are also the values,
// and 64 rope channels.
//
// A block takes up to `block_rows` rows (row r is query r / H, head r % H), and a range or a split
// of the keys, as in decode; or else a range of gangs.
#pragma once

#include "ops/attention/common/gangs.h"
#include "ops/attention/common/params.h"

namespace fatattn {

constexpr int kLatentRowBytes = 2 * (kLatentDim + kRopeDim);

struct MlaConfig : GangPlan {
  Rows q_rope, k_rope;  // whether they were given joined or apart
  Divisor page_size, row_blocks;
  int32_t prefetch_keys;  // that a block fetches to L2 while it plans
  int32_t stages;         // on mma.sync
  bool converts_cache;    // from the other 16-bit type, in shared memory
  bool uses_tma;          // on wgmma, for all tiles but a last one that is not full
  // See staging.h.
  bool has_query_factors;
  const char* plain_ends;
  uint64_t staging_offset;
};

using MlaParams = AttentionParams<MlaConfig>;

// ---- mma ----
// A team of four warps shares out the channels of its rows. A kernel is 2 * variant + is_bf16.

struct MlaVariant {
  int team_rows;
  int keys;                     // in a tile
  bool is_specialized = false;  // it has no code for gangs, conversion, staging or batch_invariant
};

constexpr MlaVariant kMlaMmaVariants[] = {{16, 32}, {16, 16}, {32, 16}, {16, 32, true}};
constexpr int kSpecializedMlaVariant = 3;  // of the first
constexpr int kMlaTeamWarps = 4, kMlaTeams = 2;
constexpr int kFewestMlaStages = 3, kMostMlaStages = 8;
constexpr int kMlaMmaHeaderBytes = 512;

// Through which a team adds up its partial scores, and then a float for each row of each warp.
FK_HD constexpr int mla_exchange_bytes(int rows, int keys) {
  return kMlaTeamWarps * rows * (2 * keys + 1) * 4;
}

FK_HD constexpr int mla_shared_bytes(MlaVariant variant, int teams, int stages) {
  return kMlaMmaHeaderBytes + teams * mla_exchange_bytes(variant.team_rows, variant.keys) +
         stages * variant.keys * kLatentRowBytes;
}

// ---- wgmma ----
// A kernel is is_bf16. The scores of any more keys would not fit beside the queries in registers.

constexpr int kMlaWgmmaRows = 64, kMlaWgmmaKeys = 48, kMlaWgmmaStages = 4;
constexpr int kMlaBoxKeys = kTileKeys;  // in one TMA copy; segments start at multiples of this
constexpr int kMlaWgmmaThreads = 384;
constexpr int kMlaWgmmaHeaderBytes = 2048 + 2 * kMlaWgmmaRows * kRopeDim;

struct MlaWgmmaParams {
  TensorMap latent, rope;
  MlaParams mla;
};

}  // namespace fatattn
