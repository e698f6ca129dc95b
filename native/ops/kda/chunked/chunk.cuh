// What the two kinds of warp in the chunked kernel share: the block's work, and the pipeline of
// prepared chunks between them.
//
// For a chunk of 16 tokens, let c be the running sum of log-decays in each channel, and S the state
// before it. Rows are tokens. With w = beta / |k|^2 and the keys as given:
//   L = strictly lower (K e^c)(K e^-c)^T       T = (I + diag(w) L)^-1 diag(w)
//   A = lower (Q e^c)(K e^-c)^T                U = T (|k| V - (K e^c) S^T)
//   O = scale / |q| ((Q e^c) S^T + A U)        S = S diag(e^c_last) + U^T (K e^(c_last - c))
// Preparing warps find all that does not depend on S. Recurring warps hold S, and do the rest.
#pragma once

#include "fatkernels/ptx/barrier.cuh"
#include "fatkernels/ptx/mma.cuh"
#include "ops/kda/params.h"
#include "ops/kda/pending_float.cuh"

namespace fatattn::kernels::kda {

using namespace fk::ptx;

// With bounded gates, K e^-c serves the state as well, which decays after it is written. To centre
// the exponents, the state is then held times 2^-58, and e^c stands for e^c 2^58.
constexpr float kBoundedBias = 58, kBoundedFactor = 0x1p58f;

// A tile is 16 tokens by 64 channels of 16 bits. This swizzle spreads every access that is made
// over all banks: matrices, whole rows, and the vec8s that a preparing warp reads and writes.
FK_DEVICE int tile_offset(int token, int vec8) {
  return token * 128 + (vec8 ^ (token / 2 % 4 + token % 2 * 4)) * 16;
}

// Values are read by four tokens, two apart.
FK_DEVICE int value_offset(int token, int vec8) { return token * 128 + (vec8 ^ (token & 6)) * 16; }

// A 16 x 16 matrix that is zero above its diagonal.
struct Triangle {
  Block top, corner, bottom;
};

// Which factors of the state's update need more than bf16, as bits.
struct Corrections {
  static constexpr int kUpdates = 1;  // the keys are parallel, so the updates cancel
  static constexpr int kKeys = 2;     // of the first 64 channels; the next bits are for the rest
  static constexpr int kAllKeys = 15 * kKeys;
};

// Inputs arrive in the tiles that their results replace: k, q and g. The block's values follow the
// struct, and then spare tiles. Those bring the second half of each vec8 of fp32 gates, and take
// what rounding took from the writing keys.
template <int kDim>
struct alignas(128) Stage {
  using Tiles = char[kDim / 64][kChunkTileBytes];

  FK_DEVICE char* values() { return reinterpret_cast<char*>(this + 1); }
  FK_DEVICE char* spare_tile(const KdaConfig& config, int half) {
    return values() + (config.value_tiles + half) * kChunkTileBytes;
  }

  Tiles reading_keys, queries, writing_keys;
  float4 decay[kDim / 16][4];          // [i][t]: channels 16i + {2t, 2t+1, 2t+8, 2t+9}
  float4 triangles[3][kWarpSize];      // each lane's blocks of T, then of A
  float4 key_norms[4], out_scales[4];  // [t]: tokens {2t, 2t+1, 2t+8, 2t+9}
  float4 update_decays[4];  // likewise: to the chunk's end if the gate is per head, else 1
  int corrections;
};

// The rows of a block's first token. In registers, they would not leave enough for the rest.
struct Starts {
  const char *queries, *keys, *gates, *values, *betas;
};

struct Header {
  Barrier full[kMostChunkStages], empty[kMostChunkStages];
  alignas(16) float gate_bias[kMaxKdaDim];
  Starts starts;
};

static_assert(sizeof(Header) <= kChunkHeaderBytes && sizeof(Stage<64>) == chunk_stage_bytes(64) &&
              sizeof(Stage<256>) == chunk_stage_bytes(256));

FK_DEVICE Header& header() { return *reinterpret_cast<Header*>(shared_at(0)); }

template <int kDim>
FK_DEVICE Stage<kDim>& stage_at(const KdaConfig& config, int index) {
  return *reinterpret_cast<Stage<kDim>*>(shared_at(kChunkHeaderBytes + index * config.stage_bytes));
}

// The i-th of the four tokens that a lane holds in a B operand or as columns of C.
FK_DEVICE int column_token(int i) { return 2 * fragment_column() + i % 2 + i / 2 * 8; }

// The i-th of the two that it holds in an A operand.
FK_DEVICE int row_token(int i) { return fragment_row() + 8 * i; }

// Some state rows of one head, over one segment of one sequence.
struct Work {
  Sequence<int32_t> segment;
  int head, first_row;
  int record;  // where its end state goes; the one before holds its start
  bool is_first, is_last;
  bool is_map;      // the rows are M's
  bool replays;     // the course is that of tails
  int tail_chunks;  // of the segment before; they come first, and have no output

  FK_DEVICE int chunks() const { return ceil_div(segment.tokens, kChunkTokens); }

  FK_DEVICE char* start_of(const Rows& rows, int of_head) const {
    return rows.at(segment.outer, segment.first, of_head);
  }

  FK_DEVICE Starts starts(const KdaProblem& problem) const {
    return {start_of(problem.q, head / problem.group), start_of(problem.k, head / problem.group),
            start_of(problem.g, head), start_of(problem.v, head) + 2 * first_row,
            start_of(problem.beta, head)};
  }

  // Tokens past the end repeat the last one, so no load needs a guard.
  FK_DEVICE const char* row(const char* start, int64_t token_stride, int token) const {
    return stepped(start, fk::min(token, segment.tokens - 1), int32_t(token_stride));
  }
};

}  // namespace fatattn::kernels::kda
