// A warp makes 16 x 16 entries of x x^T.
#include <mma.h>

using namespace nvcuda::wmma;

static __global__ void gram(const half* x, float* out, int rows, int columns) {
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, col_major> right;
  fragment<accumulator, 16, 16, 16, float> sums;
  fill_fragment(sums, 0);
  const size_t top = 16 * blockIdx.y, first = 16 * blockIdx.x;
  for (int at = 0; at < columns; at += 16) {
    load_matrix_sync(left, x + top * columns + at, columns);
    load_matrix_sync(right, x + first * columns + at, columns);
    mma_sync(sums, left, right, sums);
  }
  store_matrix_sync(out + top * rows + first, sums, rows, mem_row_major);
}

const void* tensor_cores_kernel() { return reinterpret_cast<const void*>(gram); }
