// Rows of 16-bit channels in shared memory, laid out as TMA and wgmma know it: slabs of 64
// channels, in which the 16-byte vec8s of a row are swizzled by its number.
#pragma once

#include "fatkernels/ptx/mma.cuh"

namespace fk::ptx {

template <int kRows>
struct SharedTile {
  static constexpr int kSlabBytes = kRows * 128;

  char* data;
  int lane = lane_id();  // see fresh_lane_id

  FK_DEVICE char* at(int row, int vec8, int slab = 0) const {
    return data + slab * kSlabBytes + row * 128 + (vec8 ^ row % 8) * 16;
  }

  // These take the 16 x 16 matrix whose corner is at row 16 * `down`, channel 16 * `across`.

  FK_DEVICE Matrices a_operand(int down, int across) const {
    return load_matrices(matrix_row(lane % 16, lane / 16, down, across));
  }

  // The inverse of a_operand, from sm_90.
  FK_DEVICE void store(int down, int across, const Matrices& m) const {
    store_matrices(matrix_row(lane % 16, lane / 16, down, across), m);
  }

  // Two B operands, of eight rows each, for a sum over channels.
  FK_DEVICE Matrices b_operands_by_rows(int down, int across) const {
    return load_matrices(matrix_row(lane % 8 + lane / 16 * 8, lane / 8 % 2, down, across));
  }

  // Two B operands, of eight channels each, for a sum over rows.
  FK_DEVICE Matrices b_operands_by_channels(int down, int across) const {
    return load_matrices_transposed(matrix_row(lane % 16, lane / 16, down, across));
  }

 private:
  FK_DEVICE char* matrix_row(int row, int vec8, int down, int across) const {
    return at(row, vec8 + across % 4 * 2, across / 4) + down * 16 * 128;
  }
};

// The whole block calls this, and then syncs.
FK_DEVICE void clear_shared(char* first, int bytes) {
#pragma unroll 1
  for (int base = 0; base < bytes; base += 16 * blockDim.x) {
    if (base + 16 * int(threadIdx.x) < bytes) store_as(first + base + 16 * threadIdx.x, uint4{});
  }
}

}  // namespace fk::ptx
