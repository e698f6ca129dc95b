// Joins the parts of a split request inside the kernel that made them: a second launch would cost
// more than a small call does.
//
// The blocks count their arrivals in one word of the workspace. The last to arrive joins the parts.
// When that is a lot of work, some earlier ones linger to take a slice each. They wait for a bounded
// time only, and if one leaves, the last does it all; so no block depends on another being resident.
// Whoever does a slice, its sums have the same order, and the result the same bits.
#pragma once

#include "device/atomic.cuh"
#include "kernels/common/partial.cuh"

namespace fatattn::kernels {

struct Destination {
  float* record;  // in slot zero
  RowTarget target;
};

class Meeting {
 public:
  // `record` is that of the block's first row.
  FATATTN_DEVICE Meeting(const KeySplit& split, const Slots& slots, float* record)
      : split_(split),
        slots_(slots),
        word_(reinterpret_cast<uint64_t*>(split.in_slot(record, slots[0]) + split.meeting_offset())) {}

  // The workspace may hold anything, so the word counts only under a tag, which the first block to
  // come sets and the last clears. Stray bytes equal the tag with a chance of 2^-51. Opening takes
  // two steps, so that other work can fill the time between them.
  FATATTN_DEVICE uint64_t peek() const {
    return threadIdx.x == 0 && slots_.count > 1 ? load_relaxed(word_) : kTag;
  }
  FATATTN_DEVICE void open(uint64_t peeked) const {
    if (!is_tagged(peeked)) compare_and_swap(word_, peeked, kTag);
  }

  // The whole block calls this, as number `own` of `blocks`, after storing its partial results.
  template <class DestinationOf>
  FATATTN_DEVICE void join(const AttentionProblem& problem, int own, int blocks, int rows,
                           int& shared_verdict, DestinationOf destination_of) const {
    // A warp takes a chunk of one row, with its lanes spread over the parts and the channels.
    const int count = uniform(slots_.count);
    const int part_bits = smaller(32 - __clz((count - 1) / kBatch), 5), quad_bits = 5 - part_bits;
    const int chunk_bits = larger(32 - __clz((problem.value_dim() - 1) / 4) - quad_bits, 0);
    const int tasks = uniform(rows) << chunk_bits;
    // The last part is never a helper, since its block may have other requests to go on to.
    const int wanted = smaller(tasks >> (31 - __clz(warp_count())), uniform(blocks) - 1);
    const int helpers = split_.is_one_wave && wanted > 1 ? wanted : 0;

    __syncthreads();
    if (warp_id() == 0) {
      const Verdict verdict = arrive(uniform(blocks), uniform(own) < helpers, helpers > 0);
      if (lane_id() == 0) shared_verdict = verdict;
    }
    __syncthreads();
    const int verdict = uniform(shared_verdict);
    if (verdict == kNothing) return;

    const int first = uniform(verdict == kOwnSlice ? own * warp_count() : 0) + warp_id();
    const int step = uniform(verdict == kOwnSlice ? helpers : 1) * warp_count();
#pragma unroll 1
    for (int task = first; task < tasks; task += step) {
      const int chunk = task & ((1 << chunk_bits) - 1), part_lane = lane_id() >> quad_bits;
      const int channel = 4 * ((chunk << quad_bits) + (lane_id() & ((1 << quad_bits) - 1)));
      const bool is_real = channel < problem.value_dim();
      const Destination destination = destination_of(task >> chunk_bits);
      Partial total = Partial::join<kBatch>(part_lane, 1 << part_bits, count, [&](int part) {
        return Partial::load<true>(split_.in_slot(destination.record, slots_[part]),
                                   is_real ? channel : 0, split_.state_offset());
      });
      total.join_lanes(1 << quad_bits);
      if (is_real && part_lane == 0) destination.target.write(problem, total.state, channel, total.sums);
    }
  }

 private:
  enum Verdict { kNothing, kOwnSlice, kEverything };

  static constexpr int kBatch = 4;
  static constexpr int kMostPolls = 64;  // about 20 microseconds
  // The tag, then a bit for "a helper has left", then the count. The tag is a NaN in every float.
  static constexpr uint64_t kTag = 0xffd7'ffb5'7fe9'a000, kHasLeft = 1 << 12, kCount = kHasLeft - 1;

  static FATATTN_DEVICE bool is_tagged(uint64_t word) { return word >> 13 == kTag >> 13; }

  // One lane acts for the warp. A loop that only it ran would cost the whole kernel the compiler's
  // proof that warps stay together.
  template <class Action>
  static FATATTN_DEVICE int by_first_lane(Action action) {
    return uniform(lane_id() == 0 ? int(action()) : 0);
  }

  FATATTN_DEVICE Verdict arrive(int blocks, bool is_helper, bool has_helpers) const {
    const int before = by_first_lane([&] { return add_and_order(word_, 1); });
    if (int(before & kCount) == blocks - 1) {
      if (lane_id() == 0) clear(word_);
      if (!has_helpers || before & kHasLeft) return kEverything;
      return is_helper ? kOwnSlice : kNothing;
    }
    if (!is_helper) return kNothing;
    const auto is_over = [blocks](uint64_t word) {
      return !is_tagged(word) || int(word & kCount) == blocks;
    };
#pragma unroll 1
    for (int poll = 0; poll < kMostPolls; ++poll) {
      if (by_first_lane([&] { return is_over(load_and_acquire(word_)); })) return kOwnSlice;
    }
    return by_first_lane([&] { return is_over(or_and_acquire(word_, kHasLeft)); }) ? kOwnSlice : kNothing;
  }

  const KeySplit& split_;
  const Slots slots_;
  uint64_t* word_;
};

}  // namespace fatattn::kernels
