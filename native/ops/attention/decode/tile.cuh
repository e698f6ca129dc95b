// A tile of 16 keys: how it is named, and how it lies in shared memory.
#pragma once

#include "fatkernels/ptx/grid.cuh"
#include "ops/attention/decode/params.h"

namespace fatattn::kernels {

using namespace fk::ptx;

// A tile's first key, doubled, plus one if the mask changes any of its scores.
struct TileRef {
  int32_t bits = -1;  // no tile

  FK_DEVICE explicit operator bool() const { return bits >= 0; }
  FK_DEVICE int32_t first_key() const { return bits >> 1; }
  FK_DEVICE bool needs_mask() const { return bits & 1; }
};

// Most tiles are wholly visible to every row, with scores that stay as they are.
FK_DEVICE bool needs_rules(const AttentionProblem& problem, const DecodeRow* rows, int count,
                           TileRef ref) {
  return uniform(ref.needs_mask() | problem.adjusts_scores() |
                 (ref.first_key() < rows[count - 1].rules.keys.begin) |
                 (ref.first_key() + kTileKeys > rows[0].rules.keys.end));
}

// Where a 16-byte chunk of a plain row lies in its tile. Eight rows at one chunk, or one row at
// eight chunks, cover all the banks.
FK_DEVICE int swizzled(int pitch, int row, int chunk) {
  return row * pitch + ((chunk ^ (row & 7)) << 4);
}

// The same row, at a chunk number that differs by setting the bits of `chunks`.
FK_DEVICE char* further(int offset, int chunks) {
  return shared_at((offset ^ (chunks & 7) << 4) + (chunks >> 3 << 7));
}

}  // namespace fatattn::kernels
