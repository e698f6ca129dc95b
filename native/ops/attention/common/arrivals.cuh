// Blocks count their arrivals in one word of the workspace, and the last to arrive finishes their
// work. Earlier ones may linger to help. They wait for a bounded time only, and if one leaves, the
// last does it all; so no block depends on another being resident.
//
// No kernel may spare the workspace its write-back with `discard.L2`. Reads of such a line may
// differ until it is written, and may show a tag that was cleared; the next call then goes wrong.
#pragma once

#include "fatkernels/ptx/atomic.cuh"

namespace fatattn::kernels {

using namespace fk::ptx;

class Arrivals {
 public:
  enum Verdict { kNothing, kOwnSlice, kEverything };

  Arrivals() = default;
  // Null if there is only one block.
  FK_DEVICE explicit Arrivals(uint64_t* word) : word_(word) {}

  // The workspace may hold anything, so the word counts only under a tag, which the first block to
  // come sets and the last clears. Stray bytes equal the tag with a chance of 2^-51. One thread
  // opens it, in two steps, so that other work can fill the time between them.
  FK_DEVICE uint64_t peek() const { return word_ ? load_relaxed(word_) : kTag; }
  FK_DEVICE void open(uint64_t peeked) const {
    if (!is_tagged(peeked)) compare_and_swap(word_, peeked, kTag);
  }

  // Of two blocks, one that finds the other there already may close the count without arriving.
  FK_DEVICE bool take_over(uint64_t peeked) const {
    if (peeked != kTag + 1) return false;
    load_and_acquire(word_);
    clear(word_);
    return true;
  }

  // A whole warp calls this. Each poll takes about 0.3 microseconds.
  FK_DEVICE Verdict arrive(int blocks, bool is_helper, bool has_helpers, int most_polls) const {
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
    for (int poll = 0; poll < most_polls; ++poll) {
      if (by_first_lane([&] { return is_over(load_and_acquire(word_)); })) return kOwnSlice;
    }
    return by_first_lane([&] { return is_over(or_and_acquire(word_, kHasLeft)); }) ? kOwnSlice
                                                                                   : kNothing;
  }

 private:
  // The tag, then a bit for "a helper has left", then the count. The tag is a NaN in every float.
  static constexpr uint64_t kTag = 0xffd7'ffb5'7fe9'a000, kHasLeft = 1 << 12, kCount = kHasLeft - 1;

  static FK_DEVICE bool is_tagged(uint64_t word) { return word >> 13 == kTag >> 13; }

  // One lane acts for the warp. A loop that only it ran would cost the whole kernel the compiler's
  // proof that warps stay together.
  template <class Action>
  static FK_DEVICE int by_first_lane(Action action) {
    return uniform(lane_id() == 0 ? int(action()) : 0);
  }

  uint64_t* word_;
};

}  // namespace fatattn::kernels
