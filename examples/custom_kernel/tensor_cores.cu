// A warp makes 16 x 16 entries.
#include <mma.h>

#include "problem.h"

static __global__ void gram_on_tensor_cores(const Problem p) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, col_major> right;
  fragment<accumulator, 16, 16, 16, float> sums;
  fill_fragment(sums, 0);
  const int64_t top = 16 * blockIdx.y, first = 16 * blockIdx.x;
  for (int64_t at = 0; at < p.columns; at += 16) {
    load_matrix_sync(left, p.x + top * p.columns + at, p.columns);
    load_matrix_sync(right, p.x + first * p.columns + at, p.columns);
    mma_sync(sums, left, right, sums);
  }
  store_matrix_sync(p.out + top * p.rows + first, sums, p.rows, mem_row_major);
}

FK_GROUP(tensor_cores) { return fk::listed_variants<gram_on_tensor_cores>(); }
