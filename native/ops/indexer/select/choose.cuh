// The exact best keys of one row, in rising position. Histograms narrow down the threshold, 11 bits
// at a time. Every pass looks at all scores again, so no count of equal ones can overflow anything.
// From sm_90, a cluster's blocks take a span of the row each, and send one another their counts.
#pragma once

#include "fatkernels/ptx/cluster.cuh"
#include "ops/indexer/select/units.cuh"

namespace fatattn::kernels::indexer {

class Chooser {
 public:
  static constexpr int kPasses = 3, kBins = 4 * kChooseThreads, kRunBins = 32;

  // In the whole row, and in the spans before this block's.
  struct Counts {
    uint32_t all, before;
  };

  struct Search {
    uint32_t threshold;  // the least rank in the bin that holds the last winner
    uint32_t wanted;     // of that bin
    uint32_t first;      // the winners above it, in the spans before
    Counts inside;
  };

  struct Histogram {
    alignas(16) uint32_t bins[kBins + 4];  // the next is for all ranks outside
    uint32_t runs[kBins / kRunBins];
  };

  struct Memory {
    union {
      Histogram histograms[kPasses];
      uint16_t winners[kChooseRoundKeys];  // of a round
    };
    uint2 inbox[2][kMostChoosers][kWarpSize];  // by level
    Barrier landed[2];
    uint32_t warp_totals[kChooseThreads / kWarpSize];
    Search search;
  };

  FK_DEVICE Chooser(Memory& memory, const uint32_t* scores, int keys, int block, int blocks)
      : memory_(memory), scores_(scores), block_(block), blocks_(blocks) {
    const int span = round_up(ceil_div(uint32_t(keys), blocks), kScoreRun);
    begin_ = uniform(block * span);
    end_ = uniform(fk::min(begin_ + span, keys));
#pragma unroll
    for (Histogram& each : memory.histograms) reinterpret_cast<uint4*>(each.bins)[threadIdx.x] = {};
    if constexpr (kArch >= 90) {
      if (blocks > 1) {
        if (threadIdx.x == 0) {
          for (Barrier& landed : memory.landed) landed.init(1);
        }
        announce_to_cluster();
        wait_for_cluster();
      }
    }
    __syncthreads();
  }

  // Calls `write(index, position)` for this block's winners. There must be more keys than `top`.
  template <class Write>
  FK_DEVICE void choose(uint32_t top, Write write) {
    Search search{0, top, 0, {}};
    load(begin_);
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      count(pass, search.threshold);
      if (warp_ == 0) narrow(pass, search);
      __syncthreads();
      search = memory_.search;
      if (uniform(search.inside.all == search.wanted)) break;
    }
    const uint32_t ties_before = fk::min(search.inside.before, search.wanted);
    const bool has_ties = uniform(search.inside.all != search.wanted);
    int ties = search.wanted - ties_before, first = search.first + ties_before;

    for_each_round([&](int start) {
      uint32_t wins = bits_from(search.threshold);
      if (FK_RARELY(has_ties)) {
        const uint32_t equal = wins ^ bits_from(search.threshold + 1);
        ties -=
            enumerate(equal, [&](int index, int bit) { wins ^= index >= ties ? 1u << bit : 0; });
      }
      const int winners = enumerate(wins, [&](int index, int bit) {
        memory_.winners[index] = uint16_t(kKeys * threadIdx.x + bit);
      });
#pragma unroll 1
      for (int base = 0; base < winners; base += 2 * kChooseThreads) {
#pragma unroll
        for (int index = base + threadIdx.x, i = 0; i < 2; index += kChooseThreads, ++i)
          write(index < winners, first + index,
                start + memory_.winners[fk::min(index, winners - 1)]);
      }
      first += winners;
    });
  }

 private:
  static constexpr int kKeys = kChooseRoundKeys / kChooseThreads;  // a thread's, side by side

  static FK_DEVICE int shift_of(int pass) { return fk::max(21 - 11 * pass, 0); }

  // Past the end they are zero, which is below every score and so never wins.
  FK_DEVICE void load(int start) {
    loaded_ = start;
    const int first = start + kKeys * threadIdx.x, count = end_ - first;
    const uint32_t* own = scores_ + place_of_score(first);
#pragma unroll
    for (int key = 0; key < kKeys; key += 4) {
      ranks_[key / 4] = {};
      if (key < count)
        ranks_[key / 4] = *reinterpret_cast<const Words<16>*>(own + place_of_score(key));
    }
    if (!__any_sync(kAllLanes, count > 0 && count < kKeys)) return;
#pragma unroll
    for (int key = 0; key < kKeys; ++key) ranks_[key / 4].word[key % 4] &= key < count ? ~0u : 0;
  }

  template <class Action>
  FK_DEVICE void for_each_round(Action action) {
#pragma unroll 1
    for (int start = begin_; start < end_; start += kChooseRoundKeys) {
      if (FK_RARELY(start != loaded_)) load(start);
      action(start);
    }
  }

  // Every key is counted somewhere, which is quicker than a branch for each.
  FK_DEVICE void count(int pass, uint32_t threshold) {
    Histogram& histogram = memory_.histograms[pass];
    const uint32_t outside = pass ? 1u << shift_of(pass - 1) : ~0u;
    for_each_round([&](int start) {
      if (start + warp_ * kScoreRun >= end_) return;
#pragma unroll
      for (int key = 0; key < kKeys; ++key) {
        const uint32_t height = fk::min(ranks_[key / 4].word[key % 4] - threshold, outside);
        atomicAdd(histogram.bins + (height >> shift_of(pass)), 1);
      }
    });
    __syncthreads();
    const uint4 own = reinterpret_cast<const uint4*>(histogram.bins)[threadIdx.x];
    const bool is_inside = pass < kPasses - 1 || 4 * threadIdx.x < outside;
    uint32_t sum = is_inside ? own.x + own.y + own.z + own.w : 0;
#pragma unroll
    for (int bit = 1; bit < kRunBins / 4; bit *= 2) sum += __shfl_xor_sync(kAllLanes, sum, bit);
    if (threadIdx.x % (kRunBins / 4) == 0) histogram.runs[threadIdx.x / (kRunBins / 4)] = sum;
    __syncthreads();
  }

  // To a run of bins, and then to a bin. One warp does it, with the highest pair in lane 0.
  FK_DEVICE void narrow(int pass, Search search) {
    const Histogram& histogram = memory_.histograms[pass];
    uint32_t bin = 0;
#pragma unroll 1
    for (int level = 0; level < 2; ++level) {
      const int pairs = level ? kRunBins / 2 : kBins / kRunBins / 2;
      const int pair = pairs - 1 - lane_id();
      const auto* counts =
          reinterpret_cast<const uint2*>(level ? histogram.bins + bin : histogram.runs);
      const uint2 counted = pair >= 0 ? counts[pair] : uint2{};
      Counts high{counted.y, 0}, low{counted.x, 0};
      if constexpr (kArch >= 90) {
        if (blocks_ > 1) add_other_blocks(pass, level, high, low);
      }
      const uint32_t through_low = lanes_prefix_sum(high.all + low.all);
      const bool passes_high = through_low - low.all < search.wanted,
                 passes_low = through_low < search.wanted;
      const int lane = __popc(__ballot_sync(kAllLanes, passes_low));
      const Counts own = passes_high ? low : high;
      search.inside = {__shfl_sync(kAllLanes, own.all, lane),
                       __shfl_sync(kAllLanes, own.before, lane)};
      search.wanted -= lanes_total((passes_high ? high.all : 0) + (passes_low ? low.all : 0));
      search.first += lanes_total((passes_high ? high.before : 0) + (passes_low ? low.before : 0));
      bin += __shfl_sync(kAllLanes, 2 * pair + !passes_high, lane) * (level ? 1 : kRunBins);
    }
    search.threshold += bin << shift_of(pass);
    if (lane_id() == 0) memory_.search = search;
  }

  // No block can send again at a level before this one has sent at the other, and so has read.
  FK_DEVICE void add_other_blocks(int pass, int level, Counts& high, Counts& low) {
    auto& inbox = memory_.inbox[level];
    Barrier& landed = memory_.landed[level];
    __syncwarp();
    if (lane_id() == 0) arrive_expecting(landed, (blocks_ - 1) * sizeof(inbox[0]));
    const uint2 own{low.all, high.all};
#pragma unroll
    for (int block = 0; block < kMostChoosers; ++block) {
      send_if(block < blocks_ && block != block_, block < blocks_ ? block : block_,
              reinterpret_cast<const char*>(&inbox[block_][lane_id()]), own, landed);
    }
    landed.wait(pass % 2);
#pragma unroll
    for (int block = 0; block < kMostChoosers; ++block) {
      const uint2 other = block < blocks_ && block != block_ ? inbox[block][lane_id()] : uint2{};
      high = {high.all + other.y, high.before + (block < block_ ? other.y : 0)};
      low = {low.all + other.x, low.before + (block < block_ ? other.x : 0)};
    }
  }

  FK_DEVICE uint32_t bits_from(uint32_t least) const {
    uint32_t bits = 0;
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      if (ranks_[key / 4].word[key % 4] >= least) bits |= 1u << key;
    }
    return bits;
  }

  // Calls `action(index, bit)` for each set bit, with its place among the whole round's, and gives
  // their count.
  template <class Action>
  FK_DEVICE int enumerate(uint32_t bits, Action action) {
    const int own = __popc(bits), through = lanes_prefix_sum(own);
    if (lane_id() == kWarpSize - 1) memory_.warp_totals[warp_] = through;
    __syncthreads();
    const uint32_t of_warp =
        lane_id() < kChooseThreads / kWarpSize ? memory_.warp_totals[lane_id()] : 0;
    int index = lanes_total(lane_id() < warp_ ? of_warp : 0) + through - own;
#pragma unroll 1
    for (int left = uniform(lanes_greatest(own)); left > 0; --left, bits &= bits - 1) {
      if (bits) action(index++, __ffs(bits) - 1);
    }
    __syncthreads();
    return uniform(lanes_total(of_warp));
  }

  Memory& memory_;
  const uint32_t* const scores_;
  const int block_, blocks_, warp_ = warp_id();
  int begin_, end_, loaded_;
  Words<16> ranks_[kKeys / 4];
};

}  // namespace fatattn::kernels::indexer
