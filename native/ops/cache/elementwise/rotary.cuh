// append_kv with norms and rotary embedding, for any rows.
#pragma once

#include "fatkernels/ptx/grid.cuh"
#include "ops/cache/elementwise/params.h"

namespace fatattn::kernels {

using namespace fk::ptx;

// A warp takes a row. It passes through shared memory, since q changes in place.
__global__ void __launch_bounds__(kCacheThreads)
    rotary_simt(const FK_GRID_CONSTANT RotaryProblem problem) {
  constexpr int kWarps = kCacheThreads / kWarpSize, kEach = 4;
  __shared__ float rows[kWarps][round_up(kMaxRotatedDim, kEach * kWarpSize)];
  float* values = rows[warp_id()];
  const int64_t index = (int64_t(blockIdx.y) * gridDim.x + blockIdx.x) * kWarps + warp_id();
  RotaryRow row(problem, index);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (index >= problem.rows()) return;

  row.look_up();
  const int channels = row.part().channels();
  float squares = 0;
#pragma unroll 1
  for (int first = lane_id(); first < channels; first += kEach * kWarpSize) {
    RotaryRow::Pending pending[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) pending[i] = row.fetch(first + i * kWarpSize);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      squares += row.square(pending[i]);
      values[first + i * kWarpSize] = row.turned(pending[i], first + i * kWarpSize);
    }
  }
  const float factor = row.normalizer(lanes_sum<1, kWarpSize>(squares));
#pragma unroll 1
  for (int i = lane_id(); i < channels; i += kWarpSize) values[i] = row.stored(values[i] * factor);
  __syncwarp();
  char* target = row.target();
  if (!target) return;
  with_format(row.part().to.layout.format, [&](auto tag) {
#pragma unroll 1
    for (int unit = lane_id(); unit < row.units(); unit += kWarpSize)
      row.write<decltype(tag)::value>(target, unit, values);
  });
}

}  // namespace fatattn::kernels
