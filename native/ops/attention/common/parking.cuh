// Keeps the accumulators of a long row small; see longest_sum. Their leading bits are parked, as
// bf16, in the place that the row's result will take, and the rest stays in them. Nothing is lost,
// and it needs neither registers nor workspace.
#pragma once

#include "fatkernels/ptx/mma.cuh"
#include "ops/attention/problem.h"

namespace fatattn::kernels {

using namespace fk::ptx;

// Where one row's sums wait: its result, or its partial record.
struct ParkingRow {
  char* start;
  int64_t stride;
  int channels;  // none for a row past the end

  // From `first_channel`.
  FK_DEVICE ParkingRow(const AttentionProblem& problem, void* row, bool is_record,
                       int first_channel, bool is_real)
      : start(static_cast<char*>(row)),
        stride(is_record ? 4 : problem.out.layout.channel_stride),
        channels(is_real ? problem.value_dim() - first_channel : 0) {
    start += offset_of(first_channel, stride);
  }

  // The row that another lane found. A warp's rows have the same stride.
  FK_DEVICE ParkingRow of_lane(int lane) const {
    ParkingRow row = *this;
    row.start =
        reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(start), lane));
    row.channels = __shfl_sync(kAllLanes, channels, lane);
    return row;
  }
};

FK_HD constexpr int tiles_per_run(int tile_keys, bool is_bf16) {
  return ceil_div(longest_sum(is_bf16), tile_keys);
}

struct ParkingTurn {
  bool has_parked, parks;
};

// For tiles 0 to `count` - 1, taken in order. Sums move before a tile is added, and come back
// before the last.
template <int kKeys, bool kIsBf16>
struct ForwardParking {
  static constexpr uint32_t kRun = tiles_per_run(kKeys, kIsBf16);

  static FK_DEVICE bool is_due(uint32_t tile, uint32_t count) {
    return FK_RARELY(tile >= kRun) && (tile % kRun == 0 || tile == count - 1);
  }
  static FK_DEVICE ParkingTurn turn(uint32_t tile, uint32_t count) {
    return {tile > kRun, tile < count - 1};
  }
};

// For rows g + 8 * row, in a whole warp. Adds what was parked, which has since shrunk by `factor`,
// and then parks the total or leaves it in the accumulators.
template <int kTiles>
FK_DEVICE void repark(Accumulator (&sums)[kTiles], int row, ParkingRow place, float factor,
                      ParkingTurn turn) {
  char* at = place.start + 2 * (fresh_lane_id() % 4) * place.stride;
  // It picks each tile out in turn: unrolled, its addresses would take too many registers.
#pragma unroll 1
  for (int tile = 0; tile < kTiles; ++tile, at += 8 * place.stride) {
    const bool is_real = 8 * tile < place.channels;
    uint32_t parked[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      parked[i] = load_if(turn.has_parked && is_real, at + i * place.stride, uint16_t{0});
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float own = sums[0].value[2 * row + i];
#pragma unroll
      for (int other = 1; other < kTiles; ++other)
        own = pick_if(tile == other, sums[other].value[2 * row + i], own);
      own = fmaf(__uint_as_float(parked[i] << 16), factor, own);
      const Pair leading = turn.parks ? pack_bf16(own, 0) : 0;
      store_if(turn.parks && is_real, at + i * place.stride, uint16_t(leading));
      own -= __uint_as_float(leading << 16);
#pragma unroll
      for (int other = 0; other < kTiles; ++other) {
        float& sum = sums[other].value[2 * row + i];
        sum = pick_if(tile == other, own, sum);
      }
    }
  }
  __syncwarp();  // neighbouring lanes will write results to these places
}

// The same, given the softmax's reference, and a place in shared memory for that of the parked
// sums.
template <int kTiles>
FK_DEVICE void repark(Accumulator (&sums)[kTiles], int row, ParkingRow place,
                      float& parked_reference, float reference, ParkingTurn turn) {
  repark(sums, row, place, turn.has_parked ? fast_exp(parked_reference - reference) : 0, turn);
  if (fresh_lane_id() % 4 == 0) parked_reference = reference;
  __syncwarp();
}

}  // namespace fatattn::kernels
