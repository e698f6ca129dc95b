// Gathering on any GPU, with a warp for each row; and the merge of any tier's records.
#include "fatkernels/ptx/variants.h"
#include "ops/gather/attend/merge.cuh"

namespace fatattn::kernels {

using namespace gather;

constexpr int kKeys = kGatherSimtKeys, kQuads = ceil_div(kMaxHeadDim, 128), kPitch = 128 * kQuads;

struct SimtTile {
  alignas(16) float keys[kKeys][kPitch];
  bool is_real[kKeys];

  FK_DEVICE void load(const GatherProblem& problem, const GatherPart& part, int first_key) {
#pragma unroll 1
    for (int index = warp_id(); index < kKeys; index += kGatherSimtRows) {
      const int key = first_key + index;
      const auto place = problem.place_of(part, key, problem.entry_of(part, key));
      if (lane_id() == 0) is_real[index] = place.is_real;
#pragma unroll 2
      for (int channel = lane_id(); channel < kPitch; channel += kWarpSize)
        keys[index][channel] =
            channel < problem.pool().channels ? problem.key_value(place, channel) : 0;
    }
  }

  FK_DEVICE float4 quad(int key, int index) const {
    return *reinterpret_cast<const float4*>(&keys[key][4 * lane_id() + 128 * index]);
  }
};

FK_DEVICE void attend(const GatherParams& params, const GatherPart& part, SimtTile& tile) {
  const GatherProblem& problem = params.problem;
  const int row = fk::min(warp_id(), part.rows - 1), own_end = problem.end_for(part, row);
  const float cache_scale = problem.k_scale.at(0), scale = problem.scale * cache_scale;
  WarpRow<kQuads> total;
  float query[kQuads][4];
#pragma unroll
  for (int i = 0; i < 4 * kQuads; ++i) {
    const int channel = total.channel(i / 4) + i % 4;
    query[i / 4][i % 4] =
        channel < problem.pool().channels ? problem.query_value(part, row, channel) : 0;
  }
#pragma unroll 1
  for (int first = part.begin; first < part.end; first += kKeys) {
    __syncthreads();
    tile.load(problem, part, first);
    __syncthreads();
#pragma unroll 2
    for (int key = 0; key < kKeys; ++key) {
      if (!tile.is_real[key] || first + key >= own_end) continue;
      float values[kQuads][4], dot = 0;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const float4 x = tile.quad(key, quad);
        memcpy(values[quad], &x, sizeof(x));
#pragma unroll
        for (int i = 0; i < 4; ++i) dot = fmaf(query[quad][i], values[quad][i], dot);
      }
      const float score = lanes_sum<1, kWarpSize>(dot) * scale;
      const float top = fmaxf(total.state.reference, score);
      const float shrink = fast_exp(total.state.reference - top), weight = fast_exp(score - top);
      total.state = {top, total.state.sum * shrink + weight};
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) {
        float& sum = total.sums[i / 4][i % 4];
        sum = fmaf(values[i / 4][i % 4], weight * cache_scale, sum * shrink);
      }
    }
  }
  if (warp_id() < part.rows) total.store(params, part, row);
}

__global__ void __launch_bounds__(kGatherSimtRows* kWarpSize, 2)
    mla_gather_simt(const FK_GRID_CONSTANT GatherParams params) {
  __shared__ PartQueue queue;
  __shared__ SimtTile tile;
  wait_for_previous_kernel();
  let_next_kernel_start();
  queue.for_each(
      params,
      [&](const GatherPart& part) {
        attend(params, part, tile);
        return true;
      },
      [] { __syncthreads(); });
}

__global__ void __launch_bounds__(kGatherMergeThreads, 2)
    mla_gather_merge(const FK_GRID_CONSTANT GatherParams params) {
  __shared__ Merger::Memory memory;
  let_next_kernel_start();
  wait_for_previous_kernel();
  __shared__ CutParts cut;
  if (threadIdx.x < sizeof(cut) / 16)
    reinterpret_cast<uint4*>(&cut)[threadIdx.x] =
        params.config.cluster > 1
            ? uint4{}
            : reinterpret_cast<const uint4*>(params.cut_parts + blockIdx.x)[threadIdx.x];
  __syncthreads();
#pragma unroll 1
  for (const GatherPart& part : cut.in_slot) {
    if (uniform(part.parts) == 0) continue;
    Merger::merge_share(params, part, memory);
  }
  if (!params.problem.zeroes_padding || blockIdx.y > 0) return;
  const PaddingProblem padding = padding_of(params.problem);
#pragma unroll 1
  for (int unit = blockIdx.x * kGatherMergeThreads + threadIdx.x; unit < padding.units();
       unit += gridDim.x * kGatherMergeThreads)
    padding.run(unit);
}

FK_GROUP(mla_gather_simt) { return listed_variants<mla_gather_simt, mla_gather_merge>(); }

}  // namespace fatattn::kernels
