// Copies a chunk's inputs into its stage. Loading them to registers instead would leave the wait to
// the compiler, which counts all loads as one and so waits for the latest.
#pragma once

#include "ops/kda/chunked/gates.cuh"

namespace fatattn::kernels::kda {

template <int kDim, GateForm kForm>
class ChunkLoader {
 public:
  // Elements of two bytes are too small to copy.
  struct Scalars {
    PendingFloat gates[4];
  };

  FK_DEVICE ChunkLoader(const KdaParams& params, const Work& work)
      : problem_(params.problem),
        config_(params.config),
        work_(work),
        value_count_(
            work.is_map ? 0 : fk::min(problem_.value_dim() - work.first_row, config_.block_rows)) {}

  FK_DEVICE void fetch(int chunk, Stage<kDim>& stage) {
    const int first = chunk * kChunkTokens;
    if (FK_RARELY(problem_.dim() < kDim || work_.is_map)) clear(stage);
    const int lane = fresh_lane_id();
    const Starts& starts = header().starts;
    const char *keys = starts.keys + 16 * (lane % 8), *queries = starts.queries + 16 * (lane % 8);
    const char* gates = starts.gates + (is_wide() ? 32 : 16) * (lane % 8);
    const char* first_values = starts.values + 16 * (lane % 8);
    // Unrolled, the longest form runs slower.
#pragma unroll kForm == GateForm::kPerChannel&& kArch >= 90 ? 1 : 4
    for (int i = 0; i < 4; ++i) {
      const int token = lane / 8 + 4 * i, offset = tile_offset(token, lane % 8);
      const auto copy = [&](char* tiles, const char* start, const Rows& rows, int tile_bytes) {
        const char* row = work_.row(start, rows.token_stride, first + token);
#pragma unroll
        for (int half = 0; half < kDim / 64; ++half) {
          copy_if<uint4>(64 * half + kVec8 * (lane % 8) < problem_.dim(),
                         tiles + half * kChunkTileBytes + offset, row + half * tile_bytes);
        }
      };
      copy(stage.reading_keys[0], keys, problem_.k, 128);
      copy(stage.queries[0], queries, problem_.q, 128);
      if (kForm != GateForm::kPerHead)
        copy(stage.writing_keys[0], gates, problem_.g, is_wide() ? 256 : 128);
      if (is_wide()) copy(stage.spare_tile(config_, 0), gates + 16, problem_.g, 256);

      const char* values = work_.row(first_values, problem_.v.token_stride, first + token);
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        copy_if<uint4>(64 * tile + kVec8 * (lane % 8) < value_count_,
                       stage.values() + tile * kChunkTileBytes + value_offset(token, lane % 8),
                       values + 128 * tile);
      }
    }
    commit_copies();
    fetch_scalars(first);
  }

  // Lane i gets token i's.
  FK_DEVICE PendingFloat fetch_betas(int chunk) const {
    PendingFloat betas;
    betas.fetch(problem_.beta.layout.format,
                work_.row(header().starts.betas, problem_.beta.token_stride,
                          chunk * kChunkTokens + fresh_lane_id() % kChunkTokens));
    return betas;
  }

  FK_DEVICE Scalars wait() const {
    wait_for_copies<0>();
    __syncwarp();
    return scalars_;
  }

 private:
  FK_DEVICE bool is_wide() const {
    return kForm == GateForm::kPerChannel && problem_.g.layout.format == Type::kF32;
  }

  // For channels that pad the keys, and for the rows of M, whose values are zero.
  FK_DEVICE void clear(Stage<kDim>& stage) const {
    const auto zero = [](char* first, int bytes) {
      for (int at = 0; at < bytes; at += 16 * kWarpSize)
        store_as(first + at + 16 * lane_id(), uint4{});
    };
    if (problem_.dim() < kDim) zero(stage.reading_keys[0], 3 * sizeof(stage.queries));
    zero(stage.values(), config_.stage_bytes - sizeof(stage));
    __syncwarp();
  }

  FK_DEVICE void fetch_scalars(int first) {
#pragma unroll
    for (int i = 0; i < 4 && kForm == GateForm::kPerHead; ++i) {
      scalars_.gates[i].fetch(
          problem_.g.layout.format,
          work_.row(header().starts.gates, problem_.g.token_stride, first + column_token(i)));
    }
  }

  const KdaProblem& problem_;
  const KdaConfig& config_;
  const Work& work_;
  const int value_count_;
  Scalars scalars_ = {};
};

}  // namespace fatattn::kernels::kda
