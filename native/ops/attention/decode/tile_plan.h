// How a tile of K or V is copied to shared memory.
#pragma once

#include "ops/attention/decode/params.h"

namespace fatattn {

// Whether the chunk that holds the last row's end may be read whole. Where K and V are interleaved,
// the rest of it may belong to the other.
inline bool ends_with_chunk(const Rows& cache, const Rows& other) {
  const uint64_t end = cache.layout.end;
  return end % 16 == 0 ||
         (reinterpret_cast<uint64_t>(other.data) <= end && round_up(end, 16) <= other.layout.end);
}

inline DecodeTile decode_tile(const Rows& cache, const Rows& other, int dim) {
  const RowLayout& layout = cache.layout;
  const int bytes = int(row_bytes(layout.format, layout.channels));
  const int padded = int(row_bytes(layout.format, dim));
  if (!is_block(layout.format)) {
    return {bytes, round_up(bytes, 16), fk::max(padded, 128), true,
            layout.alignment < 16 || bytes % 16 != 0};
  }
  // Room for the bytes before an unaligned row; an odd pitch spreads rows over the banks.
  const int lead = 16 - layout.alignment, chunks = ceil_div(padded + lead, 16);
  const bool is_safe =
      bytes == padded && ends_with_chunk(cache, other) && chunks == ceil_div(bytes, 16);
  return {bytes, round_up(bytes + lead, 16), 16 * (chunks | 1), false, !is_safe};
}

}  // namespace fatattn
