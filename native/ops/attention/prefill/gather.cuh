// Brings a tile of K or V into shared memory row by row, from any pages and in any narrow format.
//
// A key that must not be used is replaced by the nearest one that may, so nothing is left unwritten
// and no NaN comes in. Channels past the head size are left as they were, or cleared.
#pragma once

#include "fatkernels/ptx/tile.cuh"
#include "ops/attention/prefill/convert.cuh"
#include "ops/attention/prefill/params.h"

namespace fatattn::kernels::prefill {

FK_DEVICE int32_t nearest_usable(const PrefillWork& work, int32_t key) {
  return fk::clamp(key, work.keys.begin, work.keys.end - 1);
}

FK_DEVICE int32_t page_of(const PrefillParams& params, const PrefillWork& work, int32_t key) {
  const uint32_t page =
      params.problem.page_table.low_word(params.config.page_size.quotient(key), work.request.index);
  return fk::min(page, uint32_t(params.problem.pages - 1));
}

// `warps` warps take part, and at least kFewestWarps. They take eight rows each in turn, and none
// waits for another.
template <int kKeys, int kDim, bool kIsBf16, int kFewestWarps>
struct Gather {
  static constexpr int kSlabs = slabs_for(kDim), kMostOctets = ceil_div(kKeys, 8 * kFewestWarps);

  // Lane i has the warp's row i, and the one 32 further.
  struct Found {
    uint64_t row[ceil_div(kMostOctets, 4)];
  };

  const PrefillParams& params;
  const PrefillWork& work;
  const Rows& cache;
  const CacheCells& cells;
  int first_channel;
  int warp, warps;
  int most_channels = kDim;

  FK_DEVICE const char* row_of(int32_t key) const {
    key = nearest_usable(work, key);
    if (!params.problem.page_table)
      return cache.at(work.request.index, work.request.first_key + key, work.kv_head);
    return cache.at(page_of(params, work, key), params.config.page_size.remainder(key),
                    work.kv_head);
  }

  FK_DEVICE Found find(int tile) const {
    const int lane = fresh_lane_id();
    Found found;
#pragma unroll
    for (int octet = 0; octet < kMostOctets; octet += 4) {
      const char* row = row_of(tile * kKeys + first_row(octet + lane / 8) + lane % 8);
      found.row[octet / 4] = reinterpret_cast<uint64_t>(row) + first_byte();
    }
    return found;
  }

  // Copies are left uncommitted.
  FK_DEVICE void copy(SharedTile<kKeys> tile, const Found& found) const {
    if (FK_RARELY(cells.bytes < kSlabRowBytes)) return copy_narrow(tile, found);
    const int lane = fresh_lane_id(), count = channels() - kVec8 * (lane % 8);
#pragma unroll
    for (int pass = 0; pass < 2 * kMostOctets; ++pass) {
      const uint64_t source = __shfl_sync(kAllLanes, found.row[pass / 8], pass % 8 * 4 + lane / 8);
      const int row = own_row(pass, lane);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        copy_if<uint4>(
            row < kKeys && slab * kSlabChannels < count, tile.at(row, lane % 8, slab),
            reinterpret_cast<const char*>(source) + 16 * (lane % 8) + slab * kSlabRowBytes);
      }
    }
  }

  // Without cp.async, these two make a copy that overlaps the work between them.
  struct Fetched {
    Words<16> chunks[2 * kMostOctets][kSlabs];
  };

  FK_DEVICE Fetched fetch(SharedTile<kKeys> tile, const Found& found) const {
    if (FK_RARELY(cells.bytes < kSlabRowBytes)) copy_narrow(tile, found);
    const int lane = fresh_lane_id();
    Fetched fetched;
#pragma unroll
    for (int pass = 0; pass < 2 * kMostOctets; ++pass) {
      const uint64_t source = __shfl_sync(kAllLanes, found.row[pass / 8], pass % 8 * 4 + lane / 8);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        fetched.chunks[pass][slab] = fetch_if<Words<16>>(
            is_fetched(pass, slab, lane),
            reinterpret_cast<const char*>(source) + 16 * (lane % 8) + slab * kSlabRowBytes);
      }
    }
    return fetched;
  }

  FK_DEVICE void place(SharedTile<kKeys> tile, const Fetched& fetched) const {
    const int lane = fresh_lane_id();
#pragma unroll
    for (int pass = 0; pass < 2 * kMostOctets; ++pass) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        store_shared_if(is_fetched(pass, slab, lane), tile.at(own_row(pass, lane), lane % 8, slab),
                        fetched.chunks[pass][slab]);
      }
    }
  }

  FK_DEVICE bool converts() const {
    return cache.layout.format != (kIsBf16 ? Type::kBf16 : Type::kF16);
  }

  // After the warp's copies have landed. Eight lanes take the same slab of eight rows.
  FK_DEVICE void convert(SharedTile<kKeys> tile) const {
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first_row(first / kSlabs) < kKeys; first += 4) {
      const int lane = fresh_lane_id(), index = first + lane / 8, slab = index % kSlabs;
      const int row = first_row(index / kSlabs) + lane % 8,
                count = channels() - slab * kSlabChannels;
      if (row < kKeys && count > 0) convert(Cell(tile.at(row, 0, slab)), count);
      __syncwarp();
    }
  }

 private:
  FK_DEVICE int first_row(int octet) const { return 8 * (warp + octet * warps); }
  FK_DEVICE int own_row(int pass, int lane) const {
    return first_row(pass / 2) + pass % 2 * 4 + lane / 8;
  }
  FK_DEVICE bool is_fetched(int pass, int slab, int lane) const {
    return (cells.bytes == kSlabRowBytes) & (own_row(pass, lane) < kKeys) &
           (slab * kSlabChannels + kVec8 * (lane % 8) < channels());
  }
  FK_DEVICE int channels() const {
    return fk::min(int(cache.layout.channels) - first_channel, most_channels);
  }
  FK_DEVICE int first_byte() const { return first_channel / kSlabChannels * cells.bytes; }
  FK_DEVICE int bytes() const {
    return fk::min(cells.row_bytes - first_byte(), kSlabs * cells.bytes);
  }

  // Four lanes copy a cell. Neighbouring fours take rows whose chunks lie in different banks.
  FK_DEVICE void copy_narrow(SharedTile<kKeys> tile, const Found& found) const {
    const int lane = fresh_lane_id(), own = lane / 8 + (lane & 4), chunk = lane % 4;
    const uint64_t whole_end = cache.layout.end & ~uint64_t{15};
#pragma unroll 1
    for (int slab = 0; slab * kSlabChannels < channels(); ++slab) {
      const int first = slab * cells.bytes, size = fk::min(bytes() - first, cells.bytes);
#pragma unroll
      for (int group = 0; group < kMostOctets; group += 4) {
        const uint64_t start = found.row[group / 4] + first;
        const int lead = int(start & 15), row = first_row(group + lane / 8) + lane % 8;
        int chunks = row < kKeys ? (lead + size + 15) / 16 : 0;
        if (chunks) store_as(tile.at(row, kLeadChunk, slab), lead);
        // The array's last chunk may not be read whole.
        if (FK_RARELY(whole_end != cache.layout.end) && chunks && start + size > whole_end) {
          copy16_head(tile.at(row, --chunks, slab), reinterpret_cast<const char*>(whole_end),
                      int(start + size - whole_end), cache.layout.end);
        }
        __syncwarp();
        const uint64_t tagged = start - lead + chunks;
#pragma unroll
        for (int octet = group; octet < fk::min(group + 4, kMostOctets); ++octet) {
          const uint64_t taken = __shfl_sync(kAllLanes, tagged, octet % 4 * 8 + own);
          const char* source = reinterpret_cast<const char*>(taken & ~uint64_t{15}) + 16 * chunk;
#pragma unroll
          for (int more = 0; more < 8; more += 4) {
            copy_if<uint4>(chunk + more < int(taken & 15),
                           tile.at(first_row(octet) + own, chunk + more, slab), source + 16 * more);
          }
        }
      }
    }
  }

  FK_DEVICE void convert(Cell cell, int count) const {
    with_format(cache.layout.format, [&](auto tag) {
      constexpr Type kFormat = decltype(tag)::value;
      if constexpr (is_fp8(kFormat)) cell.fp8_to_f16<kFormat>(cache.layout.alignment == 16);
      if constexpr (is_block(kFormat)) cell.blocks_to_f16<kFormat>(cells.headroom_bits);
    });
    if (kIsBf16 || cache.layout.format == Type::kBf16) cell.to_16bit<kIsBf16>();
    if (FK_RARELY(channels() % kSlabChannels)) cell.clear_from(count);
  }
};

}  // namespace fatattn::kernels::prefill
