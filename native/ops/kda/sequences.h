// Where each sequence's tokens and state are, for the delta rule and the convolution before it.
#pragma once

#include "common/views.h"

namespace fatattn {

template <class Int>
struct Sequence {
  Int outer;  // its index on the arrays' first axis
  Int first, tokens;
  int64_t slot;  // of its state; negative for padding

  FK_HD bool is_padding() const { return slot < 0; }
};

// Whatever the index arrays hold, no access leaves its array.
struct Sequences {
  Indices cu_seqlens, accepted;
  Indices state_indices;  // its rows, if it has several, are the tokens of a step

  int64_t batch;
  int64_t max_tokens;  // that the arrays can hold of any one sequence
  int64_t total_tokens;
  int64_t slots;
  int32_t drafts;  // the tokens of a step after each of which a state is kept; or zero
  bool zeroes_padding;

  // The tokens before the first sequence and after the last may count as two more, of padding.
  FK_HD int64_t sequences() const { return batch + 2 * zeroes_padding; }

  // The previous step's token from which a sequence goes on.
  template <class Load = PlainLoad, class Int>
  FK_HD int32_t last_accepted(Int index) const {
    if (!accepted || index >= batch) return 0;
    return int32_t(fk::max<Int>(accepted.bounded<Load>(index, Int(drafts)), 1) - 1);
  }

  template <class Load = PlainLoad, class Int>
  FK_HD int64_t slot(Int index, int32_t token = 0) const {
    if (index >= batch) return -1;
    const int64_t found = state_indices ? state_indices.at<Load>(index, token) : index;
    return found < slots ? found : -1;
  }

  template <class Int>
  FK_HD Sequence<Int> sequence(Int index) const {
    return sequence(index, slot(index));
  }

  template <class Int>
  FK_HD Sequence<Int> sequence(Int index, int64_t own_slot) const {
    if (FK_RARELY(zeroes_padding && index >= batch)) {
      const Int total = Int(total_tokens);
      const Int edge = cu_seqlens.bounded<PlainLoad>(index == batch ? index : 0, total);
      return {0, index == batch ? edge : 0, index == batch ? total - edge : edge, -1};
    }
    Sequence<Int> found{cu_seqlens ? 0 : index, 0, Int(max_tokens), own_slot};
    if (cu_seqlens) {
      cu_seqlens.slice<PlainLoad>(index, Int(total_tokens), found.first, found.tokens);
    }
    return found;
  }
};

}  // namespace fatattn
