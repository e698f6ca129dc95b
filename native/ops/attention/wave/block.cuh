// What a block of a one-wave kernel does. The Engine has its arithmetic.
#pragma once

#include "ops/attention/wave/ending.cuh"

namespace fatattn::kernels::wave {

template <class Engine, const WaveVariant& kVariant, bool kIsBf16>
FK_DEVICE void run_block(const WaveParams& params) {
  constexpr int kWarpgroups = kVariant.threads / kWarpgroupThreads;
  constexpr int kFirstLoader = (kWarpgroups - 1) * kWarpgroupWarps;
  const int warp = warp_id(), computing_warps = Engine::warps_for(params.block_rows);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const LaneRequest request(params);
  if (warp == 0 && is_elected()) {
    header().pipeline.init(kWarpgroupThreads, computing_warps);
    header().all_came.init(kVariant.threads);
    publish_barriers();
  }
  if (warp == 1 && is_elected())
    for (const TensorMap& map : params.maps) prefetch_tensor_map(&map);
  __syncthreads();
  const Share share = request.share(params, kVariant.keys);
  int32_t first_row = params.row_blocks.remainder(blockIdx.x) * params.block_rows;
  if (uniform(first_row >= share.all_rows)) return;

  // The last warpgroup loads. If it has rows too, all take turns, and leave one another a tile's
  // time to drift.
  const bool take_turns = computing_warps > kFirstLoader;
  const bool is_loader = take_turns || warp >= kFirstLoader, computes = warp < computing_warps;
  const int tiles = uniform(share.tiles(kVariant.keys)), ahead = params.stages - 2 * take_turns;
  PipelineState loaded, used;
  // Only a request with more queries than were planned takes a second round.
#pragma unroll 1
  for (;;) {
    const int rows = fk::min(share.all_rows - first_row, params.block_rows);
    TileLoader<kVariant> loader(params, share, is_loader);
    const Ending<kVariant, kIsBf16> ending(params, share, first_row, rows);
    Engine engine(params, share, first_row, rows);
    if (computes) engine.load_queries();
    if (warp == 0) ending.open();
#pragma unroll 1
    for (int tile = is_loader ? -ahead : 0; tile < tiles; ++tile) {
      const uint32_t wanted = tile + ahead;
      const bool is_own = !take_turns || wanted % kWarpgroups == uint32_t(warp) / kWarpgroupWarps;
      if (is_loader && int(wanted) < tiles) loader.pass(is_own, wanted, loaded);
      if (!computes || tile < 0) continue;
      if (tile == 0) engine.take_queries();
      header().pipeline.wait_until_full(used);
      engine.take(stage_at<kVariant>(params, used), share.first_key() + tile * kVariant.keys,
                  tile == 0);
      header().pipeline.release(used);
      used.advance(params.stages);
    }
    wait_for_copies<0>();  // of the queries, if there were no keys
    if (computes) engine.publish(ending);
    ending.finish();
    first_row += params.row_blocks.value() * params.block_rows;
    if (!FK_RARELY(uniform(first_row < share.all_rows))) return;
    fence_async_access();
    sync_block();
  }
}

}  // namespace fatattn::kernels::wave
