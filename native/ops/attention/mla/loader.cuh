// Copies tiles of the cache into shared memory, eight lanes to a row, so any page size costs the
// same. Keys past the segment's end repeat its last one, so no NaN comes in.
#pragma once

#include "fatkernels/ptx/barrier.cuh"
#include "fatkernels/ptx/tile.cuh"
#include "ops/attention/mla/block.cuh"

namespace fatattn::kernels::mla {

constexpr int kLatentSlabs = kLatentDim / 64;

template <int kSlabs, bool kIsReadOnce = false, int kRows>
FK_DEVICE void copy_slabs(const char* source, int row, SharedTile<kRows> tile) {
  const int vec8 = fresh_lane_id() % 8;
  const char* first = stepped(source, vec8, 16);  // opaque, so that slabs are constant offsets
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const char* chunk = first + 128 * slab;
    if constexpr (kIsReadOnce && kArch == 90) {
      stream_if(true, tile.data + 128 * row + 16 * vec8, row % 8 * 16, slab * tile.kSlabBytes,
                chunk);
    } else {
      copy_if<uint4>(true, tile.at(row, vec8, slab), chunk);
    }
  }
}

template <int kRows>
FK_DEVICE SharedTile<kRows> rope_slab(SharedTile<kRows> tile) {
  return {tile.data + kLatentSlabs * tile.kSlabBytes};
}

template <bool kIsReadOnce, int kRows>
FK_DEVICE void copy_row(RowAddress source, int row, SharedTile<kRows> tile) {
  copy_slabs<kLatentSlabs, kIsReadOnce>(source.latent, row, tile);
  copy_slabs<1, kIsReadOnce>(source.rope, row, rope_slab(tile));
}

// From the other 16-bit type, in place. `thread` is one of kThreads that share the tile.
template <bool kToBf16, int kThreads, int kUnroll, int kRows>
FK_DEVICE void convert_tile(SharedTile<kRows> tile, int thread) {
  constexpr int kBytes = kRows * kLatentRowBytes, kStep = 16 * kThreads;
#pragma unroll 1
  for (int first = 16 * thread; first < kBytes; first += kUnroll * kStep) {
    Words<16> vec8s[kUnroll];
    const auto is_real = [&](int i) {
      return kBytes % (kUnroll * kStep) == 0 || first + i * kStep < kBytes;
    };
#pragma unroll
    for (int i = 0; i < kUnroll; ++i)
      vec8s[i] = load_as<Words<16>>(tile.data + first + (is_real(i) ? i * kStep : 0));
#pragma unroll
    for (int i = 0; i < kUnroll; ++i)
      store_shared_if(is_real(i), tile.data + first + i * kStep, repacked<kToBf16>(vec8s[i]));
  }
}

// Walks one row of every tile of a segment. Its page is asked for a step ahead.
template <int kKeys>
class RowIterator {
 public:
  RowIterator() = default;
  FK_DEVICE RowIterator(const MlaParams& params, const MlaBlock& block, int first)
      : key_(block.keys().begin + first) {
    fetch_page(params, block);
  }

  FK_DEVICE KeyPlace next(const MlaParams& params, const MlaBlock& block) {
    const KeyPlace place = KeyPlace::of(params, block.work.request.index, key(block), page_);
    key_ += kKeys;
    fetch_page(params, block);
    return place;
  }

 private:
  FK_DEVICE int32_t key(const MlaBlock& block) const { return fk::min(key_, block.keys().end - 1); }

  FK_DEVICE void fetch_page(const MlaParams& params, const MlaBlock& block) {
    const Indices& table = params.problem.page_table;
    if (table)
      page_ =
          table.low_word(params.config.page_size.quotient(key(block)), block.work.request.index);
  }

  int32_t key_;
  uint32_t page_ = 0;
};

}  // namespace fatattn::kernels::mla
