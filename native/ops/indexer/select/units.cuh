// The parts of a slab that a block scores.
#pragma once

#include "common/line.cuh"
#include "ops/indexer/select/params.h"

namespace fatattn::kernels::indexer {

struct ScorePart {
  int32_t request, first_token, first_row, queries;
  int32_t begin, end;
};

// In shared memory.
class PieceQueue {
 public:
  // The whole block calls this, and syncs before each action.
  template <class Action>
  FK_DEVICE void for_each(const IndexerParams& params, Action action) {
#pragma unroll 1
    for (int index = 0;; ++index) {
      __syncthreads();
      if (index % kWarpSize == 0) {
        if (warp_id() == 0) pieces_[lane_id()] = find(params, index);
        __syncthreads();
      }
      const Piece& piece = pieces_[index % kWarpSize];
      if (uniform(piece.request) < 0) return;
      const ScorePart part = part_of(params, piece);
      if (part.begin < part.end) action(part);
    }
  }

 private:
  struct InSlab {
    IndexerProblem::Sequence sequence;
    int32_t first, queries;
  };

  static FK_DEVICE InSlab in_slab(const IndexerParams& params, int32_t request) {
    const auto sequence = params.problem.sequence(request);
    const auto clamped = [&](int32_t row) {
      return fk::clamp(row - sequence.first_row, 0, sequence.queries);
    };
    const int32_t first = clamped(params.first_row);
    return {sequence, first, clamped(params.first_row + params.rows) - first};
  }

  // Up to five queries, reading the keys takes longer than scoring them.
  static FK_DEVICE Piece find(const IndexerParams& params, int first) {
    const int32_t most = params.config.unit_queries;
    return find_piece(
        params.config.plan, blockIdx.x, first, params.problem.batch, [&](int32_t request) {
          const InSlab own = in_slab(params, request);
          const int32_t keys =
              own.queries ? params.problem.seen(own.sequence, own.first + own.queries / 2) : 0;
          const int32_t effort = fk::clamp(own.queries, 5, fk::max(most, 5));
          return Demand{params.config.units.ceil_quotient(own.queries),
                        keys > params.problem.top ? keys * effort / 16 : 0};
        });
  }

  // It has no keys if none of its queries needs scores.
  static FK_DEVICE ScorePart part_of(const IndexerParams& params, const Piece& piece) {
    const InSlab own = in_slab(params, piece.request);
    const int32_t skipped = piece.folded_unit() * params.config.unit_queries;
    const int32_t first = own.first + skipped;
    const int32_t queries = fk::min(own.queries - skipped, params.config.unit_queries);
    int32_t keys =
        lanes_greatest(params.problem.seen(own.sequence, first + fk::min(lane_id(), queries - 1)));
    if (keys <= params.problem.top) keys = 0;
    return {uniform(piece.request),
            own.sequence.first_token + first,
            own.sequence.first_row + first,
            uniform(queries),
            uniform(Portion::key_at(piece.portion.begin, keys, params.config.grain)),
            uniform(Portion::key_at(piece.portion.end, keys, params.config.grain))};
  }

  Piece pieces_[kWarpSize];
};

}  // namespace fatattn::kernels::indexer
