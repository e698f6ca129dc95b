// The same, on any GPU.
#include <cuda_fp16.h>

static __global__ void gram(const half* x, float* out, int rows, int columns) {
  for (int entry = threadIdx.x; entry < 16 * 16; entry += blockDim.x) {
    const size_t i = 16 * blockIdx.y + entry / 16, j = 16 * blockIdx.x + entry % 16;
    float sum = 0;
    for (int at = 0; at < columns; ++at)
      sum += __half2float(x[i * columns + at]) * __half2float(x[j * columns + at]);
    out[i * rows + j] = sum;
  }
}

const void* simt_kernel() { return reinterpret_cast<const void*>(gram); }
