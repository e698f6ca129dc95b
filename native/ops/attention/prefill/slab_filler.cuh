// Copies a round's keys and values to its slab; see slabs.h. They pass through the gather that
// would otherwise read them in place, and so have the same bits.
#pragma once

#include "ops/attention/prefill/gather.cuh"

namespace fatattn::kernels::prefill {

// Channels 8 * half.. and 16 + 8 * half.. of a block, as the aligned words that hold them.
template <Type kFormat>
class HalfBlock {
 public:
  // The row starts and ends with a word.
  FK_DEVICE HalfBlock(bool is_wanted, const char* row, int block, int half) {
    const char* start = row + block * block_bytes(kFormat);
    const auto fetch = [&](uint32_t* words, int offset, int count) {
      const int skew = (block * block_bytes(kFormat) + offset) & 2;
#pragma unroll
      for (int i = 0; i <= count; ++i)
        words[i] = load_if(is_wanted && (i < count || skew), start + offset - skew + 4 * i, 0u);
    };
    fetch(head_, 0, kHeadWords);
    fetch(low_, payload_offset(kFormat) + kVec8 * half, 2);
    if constexpr (kFormat == Type::kQ8_0)
      fetch(high_, payload_offset(kFormat) + 16 + kVec8 * half, 2);
  }

  struct Vec8s {
    Words<16> low, high;
  };

  FK_DEVICE Vec8s to_f16(int headroom, int block, int half) const {
    const auto skew = [&](int offset) {
      return ((block * block_bytes(kFormat) + offset) & 2) * 0x1111;
    };
    const uint32_t head = pick_bytes(head_[0], head_[1], 0x3210 + skew(0));
    uint32_t fifths = 0;
    if constexpr (level_bits(kFormat) == 5) {
      const uint32_t later = pick_bytes(head_[1], head_[2], 0x3210 + skew(0));
      fifths =
          pick_bytes(head, later, 0x3210 + fifth_bits_offset(kFormat) * 0x1111) >> kVec8 * half;
    }
    const BlockUnpacker<kFormat, 2> unpack({head, head >> 16, fifths, fifths >> 16},
                                           {head, head >> 16, fifths >> 1, fifths >> 17}, headroom);
    const uint32_t order = 0x3120 + skew(payload_offset(kFormat));
    const auto four = [&](int word) {
      const uint32_t high =
          kFormat == Type::kQ8_0 ? pick_bytes(high_[word], high_[word + 1], order) : 0;
      return unpack(pick_bytes(low_[word], low_[word + 1], order), high, 4 * word);
    };
    const Unpacked a = four(0), b = four(1);
    return {{{a.low[0], a.low[1], b.low[0], b.low[1]}},
            {{a.high[0], a.high[1], b.high[0], b.high[1]}}};
  }

 private:
  static constexpr int kHeadWords = ceil_div(payload_offset(kFormat), 4);

  uint32_t head_[kHeadWords + 1], low_[3], high_[3];
};

// Every warp lays out the whole batch for itself, and takes every n-th task.
template <bool kIsBf16>
class SlabFiller {
 public:
  FK_DEVICE SlabFiller(const AidParams& params, int warp, int warps)
      : params_(params.common),
        problem_(params_.problem),
        slab_(params.slab),
        warp_(warp),
        warps_(warps) {}

  FK_DEVICE void run() const {
    const bool fits = !slab_.offsets || total_tokens() <= slab_.tokens;
    const bool leads = warp_ == 0 && slab_.offsets;
    if (leads && lane_id() == 0) {
      if (slab_.is_first || !fits) *slab_.has_spilled = !fits;
      slab_.offsets[0] = 0;
    }
    int32_t first_token = 0, task = warp_;
#pragma unroll 1
    for (int32_t first = 0; first < int32_t(problem_.batch); first += kWarpSize) {
      const int32_t index = first + lane_id(), own = fits ? tokens_of(index) : 0;
      const int32_t end = first_token + lanes_prefix_sum(own);
      if (leads && index < int32_t(problem_.batch)) slab_.offsets[index + 1] = end;
#pragma unroll 1
      for (unsigned left = __ballot_sync(kAllLanes, own > 0); left; left &= left - 1) {
        const int lane = __ffs(left) - 1;
        task = fill(first + lane, __shfl_sync(kAllLanes, end, lane), task);
      }
      first_token = __shfl_sync(kAllLanes, end, kWarpSize - 1);
    }
  }

 private:
  using Rows = Gather<kSlabTaskKeys, kSlabTaskChannels, kIsBf16, 1>;

  FK_DEVICE int32_t tokens_of(int32_t index) const {
    const SplitRequest request = problem_.request(fk::min(index, int32_t(problem_.batch) - 1));
    if (index >= int32_t(problem_.batch) || !params_.split.serves(request)) return 0;
    return request.keys - (slab_.trims ? Tiles(problem_, request).keys.begin : 0);
  }

  // Past the slab's size, it is only a lower bound.
  FK_DEVICE int32_t total_tokens() const {
    int32_t total = 0;
#pragma unroll 1
    for (int32_t first = 0; first < int32_t(problem_.batch); first += kWarpSize)
      total = fk::min(total + tokens_of(first + lane_id()), slab_.tokens + 1);
    return lanes_total(total);
  }

  // The request's keys end at `end_token`. Tasks go by heads first, since those share lines. Gives
  // this warp's first task of the next request.
  FK_DEVICE int32_t fill(int32_t index, int32_t end_token, int32_t task) const {
    PrefillWork work;
    work.request = problem_.request(index);
    work.keys = Tiles(problem_, work.request).keys;
    const int key_parts = ceil_div(problem_.dim(), kSlabTaskChannels),
              parts = key_parts + ceil_div(problem_.value_dim(), kSlabTaskChannels);
    const int32_t first_tile = work.keys.begin / kSlabTaskKeys;
    const int32_t tasks =
        uniform((ceil_div(work.keys.end, kSlabTaskKeys) - first_tile) * parts * problem_.kv_heads);
#pragma unroll 1
    for (; task < tasks; task += warps_) {
      work.kv_head = params_.config.kv_heads.remainder(task);
      const uint32_t rest = params_.config.kv_heads.quotient(task);
      const int part = rest % parts;
      const bool is_k = part < key_parts;
      const Rows rows{params_,
                      work,
                      is_k ? problem_.k : problem_.v,
                      is_k ? params_.config.k : params_.config.v,
                      (is_k ? part : part - key_parts) * kSlabTaskChannels,
                      0,
                      1};
      copy(rows, first_tile + rest / parts, is_k ? slab_.k : slab_.v,
           work.kv_head * slab_.tokens + end_token - work.request.keys);
    }
    return task - tasks;
  }

  // Blocks go straight through registers, a half to a lane. That takes half the instructions, and
  // the stores start after a quarter of the loads.
  template <Type kFormat>
  FK_DEVICE void unpack(const Rows& rows, int32_t index, char* target, int32_t origin) const {
    constexpr int kRows = 4, kBatch = 2;  // of a warp at once; and of those in flight
    const int lane = fresh_lane_id(), channels = int(rows.cache.layout.channels);
    const int block = lane % 8 / 2, half = lane % 2,
              channel = rows.first_channel + kBlockChannels * block + kVec8 * half;
    const uint64_t found = rows.find(index).row[0];
    const int32_t own_key = index * kSlabTaskKeys + lane / 8;
    const uint32_t first_real = own_key - rows.work.keys.begin,
                   real_keys = channel < channels ? rows.work.keys.end - rows.work.keys.begin : 0;
    target = stepped(target + 2 * channel, origin + own_key, 2 * channels);
    const auto fetch = [&](int row) {
      const uint64_t source = __shfl_sync(kAllLanes, found, row + lane / 8);
      return HalfBlock<kFormat>(row < kSlabTaskKeys && first_real + row < real_keys,
                                reinterpret_cast<const char*>(source), block, half);
    };
    HalfBlock<kFormat> next[kBatch] = {fetch(0), fetch(kRows)};
#pragma unroll 1
    for (int first = 0; first < kSlabTaskKeys; first += kBatch * kRows) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * kRows;
        const auto [low, high] = next[i].to_f16(rows.cells.headroom_bits, block, half);
        next[i] = fetch(row + kBatch * kRows);
        char* at = stepped(target, row, 2 * channels);
        store_if(first_real + row < real_keys, at, bit_cast<uint4>(low));
        store_if(first_real + row < real_keys, at + 2 * 16, bit_cast<uint4>(high));
      }
    }
  }

  // Key 0 would be in row `origin` of `target`.
  FK_DEVICE void copy(const Rows& rows, int32_t index, char* target, int32_t origin) const {
    if (!kIsBf16 && slab_.is_direct && is_block(rows.cache.layout.format)) {
      return with_format(rows.cache.layout.format, [&](auto tag) {
        if constexpr (is_block(decltype(tag)::value))
          unpack<decltype(tag)::value>(rows, index, target, origin);
      });
    }
    const SharedTile<kSlabTaskKeys> tile{shared_at(warp_id() * kSlabTaskBytes)};
    rows.copy(tile, rows.find(index));
    commit_copies();
    wait_for_copies<0>();
    if (rows.converts()) rows.convert(tile);
    __syncwarp();
    const int channels = int(rows.cache.layout.channels), vec8 = lane_id() % 16;
    const int channel = rows.first_channel + kVec8 * vec8;
    const int own_row = lane_id() / 16, own_key = index * kSlabTaskKeys + own_row;
    const uint32_t first_real = own_key - rows.work.keys.begin,
                   real_keys = channel < channels ? rows.work.keys.end - rows.work.keys.begin : 0;
    target = stepped(target + 2 * channel, origin + own_key, 2 * channels);
#pragma unroll
    for (int row = 0; row < kSlabTaskKeys; row += 2) {
      store_if(first_real + row < real_keys, stepped(target, row, 2 * channels),
               load_as<uint4>(tile.at(own_row + row % 8, vec8 % 8, vec8 / 8) +
                              row / 8 * 8 * kSlabRowBytes));
    }
    __syncwarp();
  }

  const PrefillParams& params_;
  const AttentionProblem& problem_;
  const SlabTarget& slab_;
  const int warp_, warps_;
};

}  // namespace fatattn::kernels::prefill
