// A recurring warp: carries its rows of the state through the prepared chunks. Everything is
// transposed against chunk.cuh: rows are value channels, and columns are tokens.
#pragma once

#include "ops/kda/chunked/carrier.cuh"
#include "ops/kda/chunked/inverse.cuh"

namespace fatattn::kernels::kda {

template <int kDim, int kRows, bool kIsBf16, bool kIsBounded>
class Recurrence : public Carrier<kDim, kRows> {
  using Base = Carrier<kDim, kRows>;
  using Base::config_, Base::kTiles, Base::own_row_, Base::state_, Base::work_;
  using typename Base::Values;

 public:
  using Base::Base;

  FK_DEVICE void run() {
    this->start();
    if (work_.segment.tokens > 0) {
      if (kIsBounded) state_.scale(1 / kBoundedFactor);
      if (kDim <= kMostCutDim && this->finds_maps()) {
        take_chunks<false>();
      } else {
        take_chunks<true>();
      }
      if (kIsBounded) state_.scale(kBoundedFactor);
    }
    this->finish();
  }

 private:
  // A tile of rows, by tokens 0-7 and 8-15.
  struct Columns {
    Accumulator early, late;

    // Row g or g + 8, and the i-th of the lane's tokens.
    FK_DEVICE float& at(int row, int i) { return (i / 2 ? late : early).value[2 * row + i % 2]; }

    FK_DEVICE void add_product(const Matrices& rows, const Matrices& tokens) {
      mma<true>(early, rows, tokens.pair[0], tokens.pair[1]);
      mma<true>(late, rows, tokens.pair[2], tokens.pair[3]);
    }

    // += x triangle^T, with x scaled by `factor`
    FK_DEVICE void add_product(const Columns& x, float factor, const Triangle& triangle) {
      const Block top = upper_block(x.early) * factor, bottom = lower_block(x.early) * factor;
      mma_tf32(late, top, bottom, triangle.corner);
      mma_tf32(early, top, bottom, triangle.top);
      mma_tf32(late, upper_block(x.late) * factor, lower_block(x.late) * factor, triangle.bottom);
    }
  };

  template <bool kHasOutput>
  FK_DEVICE void take_chunks() {
    PipelineState place;
    for (int chunk = 0; chunk < work_.chunks(); ++chunk) {
      Stage<kDim>& stage = stage_at<kDim>(config_, place.stage);
      header().full[place.stage].wait(place.phase);
      const int corrections = uniform(stage.corrections);
      Columns errors[kTiles] = {}, outputs[kTiles] = {}, updates[kTiles] = {};
      read_state<kHasOutput>(stage, errors, outputs);
      subtract_from_values(stage, errors);

      const float4 a = stage.triangles[0][lane_id()], b = stage.triangles[1][lane_id()],
                   c = stage.triangles[2][lane_id()];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        updates[tile].add_product(errors[tile], 1, {{a.x, a.y}, {a.z, a.w}, {b.x, b.y}});
        if (kHasOutput) {
          outputs[tile].add_product(updates[tile], kTf32Unbias,
                                    {{b.z, b.w}, {c.x, c.y}, {c.z, c.w}});
        }
      }
      if (!kIsBounded) decay_updates(stage, updates);
      write_state(stage, updates, corrections);
      if (kHasOutput) write_outputs(stage, chunk, outputs);
      header().empty[place.stage].arrive();
      place.advance(config_.stages);
    }
  }

  // In the 16 x 16 matrix of channels 16 * step and on.
  static FK_DEVICE const char* matrix_row(const char* tiles, int token, int vec8, int step) {
    return tiles + step / 4 * kChunkTileBytes + (tile_offset(token, vec8) ^ step % 4 * 32);
  }

  template <bool kHasOutput>
  FK_DEVICE void read_state(const Stage<kDim>& stage, Columns (&recalled)[kTiles],
                            Columns (&outputs)[kTiles]) {
    const int token = lane_id() % 8 + lane_id() / 16 * 8, vec8 = lane_id() / 8 % 2;
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      const Matrices keys = load_matrices(matrix_row(stage.reading_keys[0], token, vec8, step));
      Matrices queries;
      if (kHasOutput) queries = load_matrices(matrix_row(stage.queries[0], token, vec8, step));
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const Matrices rows = state_.operand(tile, step);
        recalled[tile].add_product(rows, keys);
        if (kHasOutput) outputs[tile].add_product(rows, queries);
      }
      if (!kIsBounded) state_.decay(step, stage.decay[step][fragment_column()]);
    }
  }

  FK_DEVICE void subtract_from_values(Stage<kDim>& stage, Columns (&recalled)[kTiles]) const {
    const float4 norms = stage.key_norms[fragment_column()];
    const char* first = stage.values() + own_row_ / 64 * kChunkTileBytes + own_row_ % kVec8 * 2 +
                        value_offset(column_token(0), own_row_ % 64 / kVec8);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto given = load_as<Values>(first + (i % 2 + i / 2 * 8) * 128);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const float2 values = unpack<kIsBf16>(given.word[tile]);
        recalled[tile].at(0, i) = values.x * (&norms.x)[i] - recalled[tile].at(0, i);
        recalled[tile].at(1, i) = values.y * (&norms.x)[i] - recalled[tile].at(1, i);
      }
    }
  }

  static FK_DEVICE void decay_updates(const Stage<kDim>& stage, Columns (&updates)[kTiles]) {
    const float4 factors = stage.update_decays[fragment_column()];
#pragma unroll
    for (int i = 0; i < 8 * kTiles; ++i) updates[i / 8].at(i / 4 % 2, i % 4) *= (&factors.x)[i % 4];
  }

  // As rounded to bf16, or what that rounding took from them.
  template <bool kRemainder>
  static FK_DEVICE void round(Columns (&updates)[kTiles], Matrices (&rounded)[kTiles]) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const float x = updates[i / 4].at(i % 2, i & 2), y = updates[i / 4].at(i % 2, (i & 2) + 1);
      const Pair pair = pack_bf16(x, y);
      rounded[i / 4].pair[i % 4] = kRemainder ? pack_bf16_remainder(x, y, pair) : pair;
    }
  }

  FK_DEVICE void add_to_state(const Matrices (&updates)[kTiles], const char* key_tiles, int step) {
    const Matrices keys =
        load_matrices_transposed(matrix_row(key_tiles, lane_id() % 16, lane_id() / 16, step));
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      mma_wide<true>(state_.tiles[tile] + 2 * step, updates[tile], keys);
  }

  // Either factor's remainder times the other.
  FK_DEVICE void correct_state(Stage<kDim>& stage, Columns (&updates)[kTiles], int corrections) {
    Matrices rounded[kTiles];
    if (FK_RARELY(corrections & Corrections::kUpdates)) {
      round<true>(updates, rounded);
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step)
        add_to_state(rounded, stage.writing_keys[0], step);
    }
    round<false>(updates, rounded);
#pragma unroll
    for (int half = 0; half < kDim / 64; ++half) {
      if (!(corrections & Corrections::kKeys << half)) continue;
#pragma unroll
      for (int step = 4 * half; step < 4 * half + 4; ++step)
        add_to_state(rounded, stage.spare_tile(config_, 0), step);
    }
  }

  FK_DEVICE void write_state(Stage<kDim>& stage, Columns (&updates)[kTiles], int corrections) {
    if (FK_RARELY(corrections)) correct_state(stage, updates, corrections);
    Matrices rounded[kTiles];
    round<false>(updates, rounded);
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      add_to_state(rounded, stage.writing_keys[0], step);
      if (kIsBounded) state_.decay(step, stage.decay[step][fragment_column()]);
    }
  }

  FK_DEVICE void write_outputs(const Stage<kDim>& stage, int chunk,
                               Columns (&outputs)[kTiles]) const {
    const float4 scales = stage.out_scales[fragment_column()];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = (&scales.x)[i];
      Values values;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        values.word[tile] =
            pack<kIsBf16>(outputs[tile].at(0, i) * scale, outputs[tile].at(1, i) * scale);
      }
      this->write(chunk >= work_.tail_chunks, chunk * kChunkTokens + column_token(i), values);
    }
  }
};

}  // namespace fatattn::kernels::kda
