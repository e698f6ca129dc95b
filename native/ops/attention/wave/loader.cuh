// Copies a share's queries and tiles to shared memory. What lies outside the share or the head
// arrives as zeros.
#pragma once

#include "fatkernels/ptx/tma.cuh"
#include "fatkernels/ptx/wgmma.cuh"
#include "ops/attention/wave/share.cuh"

namespace fatattn::kernels::wave {

// Shared memory is this, each group's queries, and the stages.
struct Header {
  Pipeline<kMostWaveStages> pipeline;
  Barrier all_came;
  int verdict;
};

FK_DEVICE Header& header() { return *reinterpret_cast<Header*>(shared_at(0)); }

// Once some warps have passed numbered barriers, racecheck reports hazards across a __syncthreads.
FK_DEVICE void sync_block() { header().all_came.arrive_and_wait(); }

template <const WaveVariant& kVariant>
FK_DEVICE char* stage_at(const WaveParams& params, PipelineState place) {
  constexpr int kStageBytes = kVariant.stage_bytes();
  return shared_at(params.stages_offset + place.stage * kStageBytes);
}

FK_DEVICE int own_row() { return threadIdx.x % kWarpgroupThreads / 8; }

// A warpgroup copies 16 queries into a SharedTile<kRows>, eight lanes to a row. `source` is that of
// `own_row()`, and what lies past its `bytes` arrives as zeros.
template <int kSlabs, int kRows>
FK_DEVICE void copy_queries(char* tile, const char* source, int bytes) {
  const int vec8 = threadIdx.x % 8;
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const int byte = 128 * slab + 16 * vec8;
    gather_if<16>(true, byte < bytes,
                  shared_address(SharedTile<kRows>{tile}.at(own_row(), vec8, slab)), source + byte);
  }
}

// A warpgroup loads a tile. Even warps take the keys and odd ones the values, and the two
// pairs take runs of 16 in turn. That is by TMA, because cp.async that waits for a busy memory
// holds up the exponentials of its neighbours.
template <const WaveVariant& kVariant>
class TileLoader {
 public:
  // Lane i holds the page of the i-th run, for this batch of 32 and for the next.
  FK_DEVICE TileLoader(const WaveParams& params, const Share& share, bool is_loader)
      : params_(params), share_(share) {
    page_ = read_page(0, is_loader);
    next_page_ = read_page(kWarpSize, is_loader);
  }

  // Every loader calls this for every tile, in order, and loads those that are its own.
  FK_DEVICE void pass(bool is_own, int tile, PipelineState& place) {
    if (is_own) load(tile, place);
    place.advance(params_.stages);
    if ((tile + 1) * kRuns % kWarpSize == 0) {
      page_ = next_page_;
      next_page_ = read_page((tile + 1) * kRuns + kWarpSize, true);
    }
  }

 private:
  static constexpr int kKeys = kVariant.keys, kRuns = kKeys / kTileKeys,
                       kRunBytes = kTileKeys * 128;
  static constexpr int kKeySlabs = kVariant.key_slabs, kValueSlabs = kVariant.value_slabs;

  struct Run {
    bool is_values;
    uint32_t page;
    int32_t token, key;

    FK_DEVICE int slabs() const { return is_values ? kValueSlabs : kKeySlabs; }
  };

  FK_DEVICE void load(int tile, PipelineState place) const {
    const int warp = fresh_warp_id() % kWarpgroupWarps;
    const bool is_values = warp % 2;
    char* start =
        stage_at<kVariant>(params_, place) + is_values * kKeySlabs * SharedTile<kKeys>::kSlabBytes;
    Barrier& full = header().pipeline.full[place.stage];
    header().pipeline.wait_until_empty(place);
#pragma unroll 1
    for (int run = warp / 2; run < kRuns; run += 2) {
      const int32_t key = share_.first_key() + kTileKeys * (tile * kRuns + run);
      const uint32_t page =
          fk::min(__shfl_sync(kAllLanes, page_, tile * kRuns + run), params_.last_page);
      const Run source{is_values, page, params_.page_size.remainder(key), key};
      const auto [begin, end] = share_.keys;
      if (FK_RARELY(uniform(key < begin || (key < end && key + kTileKeys > end)))) {
        copy_part(source, start + run * kRunBytes);
      } else {
        copy_whole(source, start + run * kRunBytes, full);
      }
    }
    full.arrive_when_copied();
  }

  // A run past the share's end is asked for from outside the array, which gives zeros.
  FK_DEVICE void copy_whole(Run run, char* target, Barrier& full) const {
    const WaveRows& rows = params_.cache[run.is_values];
    const int outer = run.key >= share_.keys.end ? -1 : rows.outer_stride ? int(run.page) : 0;
    const int head = rows.head_stride ? Share::kv_head(params_) : 0;
    if (is_elected()) {
      expect_bytes(full, run.slabs() * kRunBytes);
#pragma unroll
      for (int slab = 0; slab < kKeySlabs; ++slab) {
        if (slab < run.slabs()) {
          copy_box(target + slab * SharedTile<kKeys>::kSlabBytes, &params_.maps[run.is_values],
                   64 * slab, run.token, head, outer, full, params_.l2_policy);
        }
      }
    }
    __syncwarp();
  }

  // At an end of the request. The other rows of its page may hold anything.
  FK_DEVICE void copy_part(Run run, char* target) const {
    const WaveRows& rows = params_.cache[run.is_values];
#pragma unroll 1
    for (int i = 0; i < 4 * run.slabs(); ++i) {
      const int row = i % 4 * 4 + fresh_lane_id() / 8, vec8 = fresh_lane_id() % 8, slab = i / 4;
      const int32_t key = run.key + row, byte = 128 * slab + 16 * vec8;
      gather_if<16>(true, key >= share_.keys.begin && key < share_.keys.end && byte < rows.bytes,
                    shared_address(SharedTile<kKeys>{target}.at(row, vec8, slab)),
                    rows.at(run.page, run.token + row, Share::kv_head(params_)) + byte);
    }
  }

  // An unpaged cache has one endless page for each request.
  FK_DEVICE uint32_t read_page(int first_run, bool is_wanted) const {
    const int32_t key = share_.first_key() + (first_run + fresh_lane_id()) * kTileKeys;
    const char* row =
        params_.page_table + uint64_t{uint32_t(share_.request)} * params_.table_stride;
    return load_if(is_wanted && params_.page_table && key < share_.keys.end,
                   stepped(row, params_.page_size.quotient(key), 4), uint32_t(share_.request));
  }

  const WaveParams& params_;
  const Share& share_;
  uint32_t page_, next_page_;
};

}  // namespace fatattn::kernels::wave
