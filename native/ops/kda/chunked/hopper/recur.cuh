// A recurring warpgroup: carries 64 rows of the state through the prepared chunks. Everything is
// transposed against stage.cuh: rows are value channels, and columns are tokens.
#pragma once

#include "ops/kda/chunked/carrier.cuh"
#include "ops/kda/chunked/hopper/stage.cuh"

namespace fatattn::kernels::kda::hopper {

class Recurrence : public Carrier<kDim, 16> {
 public:
  using Carrier::Carrier;

  FK_DEVICE void run() {
    start();
    if (finds_maps()) {
      take_chunks<false>();
    } else {
      take_chunks<true>();
    }
    finish();
  }

 private:
  using Columns = Accumulator[kTokens / 8];
  struct Operands {
    Matrices at[kTokens / 8];
  };
  // For a lane's eight tokens.
  struct Scalars {
    float4 halves[2];

    FK_DEVICE explicit Scalars(const float (&all)[kTokens]) {
      const auto* own = reinterpret_cast<const float4*>(all) + 2 * fragment_column();
      halves[0] = own[0], halves[1] = own[1];
    }
    // That of an accumulator's value.
    FK_DEVICE float of(int tile, int i) const {
      return (&halves[tile / 2].x)[tile % 2 * 2 + i % 2];
    }
  };

  template <bool kHasOutput>
  FK_DEVICE void take_chunks() {
    const int tokens = uniform(work_.segment.tokens);
    const Pair value_mask = kHasOutput || !work_.is_map ? ~0u : 0;  // the rows of M have none
    PipelineState place;
#pragma unroll 1
    for (int first = 0; first < tokens; first += kTokens) {
      Stage& stage = shared().stages[place.stage];
      const Factors& factors = shared().factors[place.stage];
      Matrices rows[kDim / 16];
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) rows[step] = state_.operand(0, step);
      shared().prepared.wait_until_full(place);

      Columns recalled, outputs, updates;
      begin_products();
      read_state(recalled, rows, stage.keys[0]);
      if (kHasOutput) read_state(outputs, rows, stage.queries[0]);
      const Operands values = load_values(stage, value_mask);
      const Scalars recalling(factors.recalling);
      state_.scale(factors.decay);
      wait_for_products<kHasOutput>(recalled);
      const Operands missed = errors(values, recalled, recalling);
      if (kHasOutput) wait_for_products<0>(outputs);  // which frees the registers of `rows`
      mix<false>(updates, missed, stage.updating);

      if (kHasOutput) {
        const Scalars reading(factors.reading);
#pragma unroll
        for (int i = 0; i < 16; ++i) outputs[i / 4].value[i % 4] *= reading.of(i / 4, i);
      }
      const Scalars writing(factors.writing);
      const bool has_parallel_keys = uniform(factors.has_parallel_keys);
      wait_for_products<0>(updates);
      if (FK_RARELY(has_parallel_keys)) {
        write_state<true>(updates, writing, stage);
        wait_for_products<0>(state_.tiles[0]);
      }
      if (kHasOutput) mix<true>(outputs, as_operands(updates), stage.attending);
      write_state<false>(updates, writing, stage);
      if (kHasOutput) {
        wait_for_products<1>(outputs);
        write_outputs(first, outputs);
      }
      wait_for_products<0>(state_.tiles[0]);
      shared().prepared.release(place);
      place.advance(kStages);
    }
  }

  static FK_DEVICE void read_state(Columns& sums, const Matrices (&rows)[kDim / 16], char* tile) {
    wgmma<true, false, false>(sums, rows[0], Descriptor::over_channels(Tile{tile}, 0));
#pragma unroll
    for (int step = 1; step < kDim / 16; ++step)
      wgmma<true, true, false>(sums, rows[step], Descriptor::over_channels(Tile{tile}, step));
    commit_products();
  }

  // Pairs of rows, in the first two words.
  FK_DEVICE Operands load_values(Stage& stage, Pair mask) const {
    Operands values;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const char* at = Tile{stage.values[0]}.at(2 * fragment_column() + i % 2,
                                                own_row_ % 64 / kVec8, own_row_ / 64);
      const Pair pair = load_as<Pair>(at + own_row_ % kVec8 * 2 + i / 2 * 1024);
      values.at[i / 2].pair[i % 2] = pair & mask;
    }
    return values;
  }

  // Even tokens are the first half of a tf32 operand.
  template <class Value>
  static FK_DEVICE Operands operands(Value value) {
    Operands result;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      result.at[i / 4].pair[i % 2 * 2 + i / 2 % 2] = __float_as_uint(value(i / 4, i % 4));
    return result;
  }

  static FK_DEVICE Operands as_operands(const Columns& x) {
    return operands([&](int tile, int i) { return x[tile].value[i]; });
  }

  static FK_DEVICE Operands errors(const Operands& values, const Columns& recalled,
                                   const Scalars& recalling) {
    return operands([&](int tile, int i) {
      const float2 rows = unpack<true>(values.at[tile].pair[i % 2]);
      return (i / 2 ? rows.y : rows.x) - recalled[tile].value[i] * recalling.of(tile, i);
    });
  }

  // Starts sums = x matrix^T, or +=.
  template <bool kAdds>
  static FK_DEVICE void mix(Columns& sums, const Operands& x, char* matrix) {
    begin_products();
    wgmma_tf32<kAdds>(sums, x.at[0], Descriptor::over_channels(Tile{matrix}, 0));
#pragma unroll
    for (int step = 1; step < kTokens / 8; ++step)
      wgmma_tf32<true>(sums, x.at[step], Descriptor::over_channels(Tile{matrix}, step));
    commit_products();
  }

  // With the updates as rounded to bf16, or with what that rounding took from them.
  template <bool kRemainder>
  FK_DEVICE void write_state(const Columns& updates, const Scalars& writing, Stage& stage) {
    Matrices rounded[kTokens / 16];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* own = updates[i / 2].value + i % 2 * 2;
      const float x = own[0] * writing.of(i / 2, 0), y = own[1] * writing.of(i / 2, 1);
      const Pair pair = pack_bf16(x, y);
      rounded[i / 4].pair[i % 4] = kRemainder ? pack_bf16_remainder(x, y, pair) : pair;
    }
    begin_products();
#pragma unroll
    for (int step = 0; step < kTokens / 16; ++step)
      wgmma_over_rows<true>(state_.tiles[0], rounded[step], Tile{stage.keys[0]}, step);
    commit_products();
  }

  FK_DEVICE void write_outputs(int first, const Columns& outputs) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* own = outputs[i / 2].value + i % 2;
      write(true, first + i / 2 * 8 + 2 * fragment_column() + i % 2, {{pack_bf16(own[0], own[2])}});
    }
  }
};

}  // namespace fatattn::kernels::kda::hopper
