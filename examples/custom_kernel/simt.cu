// A thread makes one entry, of any problem and on any GPU.
#include <cuda_fp16.h>

#include "problem.h"

static __global__ void gram_on_simt(const Problem p) {
  const int64_t i = 16 * blockIdx.y + threadIdx.x / 16, j = 16 * blockIdx.x + threadIdx.x % 16;
  if (i >= p.rows || j >= p.rows) return;
  float sum = 0;
  for (int64_t at = 0; at < p.columns; ++at)
    sum += float(p.x[i * p.columns + at]) * float(p.x[j * p.columns + at]);
  p.out[i * p.rows + j] = sum;
}

FK_GROUP(simt) { return fk::listed_variants<gram_on_simt>(); }
