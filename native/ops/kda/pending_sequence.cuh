// Sequences::sequence for a decode step: every index is asked for at once, with no branch.
#pragma once

#include "common/pending_index.h"
#include "ops/kda/sequences.h"

namespace fatattn::kernels {

class PendingSequence {
 public:
  // `index` is in the batch.
  FK_DEVICE PendingSequence(const Sequences& all, int32_t index)
      : all_(all),
        index_(index),
        first_(all.cu_seqlens, divergent(index)),
        end_(all.cu_seqlens, divergent(index) + 1),
        column_(fk::max(PendingIndex(all.accepted, index).bounded(all.drafts), 1) - 1) {}

  // Where its tokens start if all sequences have `tokens` of them; negative if that is past the
  // end.
  FK_DEVICE int32_t likely_first(int32_t tokens) const {
    const int32_t found = all_.cu_seqlens ? index_ * tokens : 0;
    return found < int32_t(all_.max_tokens) ? found : -1;
  }

  // Sequences::last_accepted.
  FK_DEVICE int32_t column() const { return column_; }

  FK_DEVICE PendingIndex fetch_slot(int32_t column) const {
    return {all_.state_indices, divergent(index_), column};
  }

  // Negative if there is none.
  FK_DEVICE int32_t slot(const PendingIndex& pending) const {
    const int64_t found = pending.value() + (all_.state_indices ? 0 : index_);
    return uint64_t(found) < uint64_t(all_.slots) ? int32_t(found) : -1;
  }

  FK_DEVICE int32_t first() const { return first_.bounded(int32_t(all_.total_tokens)); }

  FK_DEVICE int32_t tokens() const {
    const int32_t packed = fk::max(end_.bounded(int32_t(all_.total_tokens)) - first(), 0);
    return all_.cu_seqlens ? packed : int32_t(all_.max_tokens);
  }

 private:
  const Sequences& all_;
  const int32_t index_;
  const PendingIndex first_, end_;
  const int32_t column_;
};

}  // namespace fatattn::kernels
