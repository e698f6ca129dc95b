#include <cuda_runtime_api.h>

#define FAT_ABSENT_GROUP(name)
#define FAT_BUILT_GROUP(name, verified, images) const void* name##_kernel();
#include "groups.inc"
#undef FAT_BUILT_GROUP

#define FAT_BUILT_GROUP(name, verified, images) {#name, name##_kernel()},
static const struct {
  const char* name;
  const void* kernel;
} kGroups[] = {
#include "groups.inc"
};

static cudaError_t run(const void* kernel, const void* x, float* out, int rows, int columns) {
  const size_t x_bytes = 2ul * rows * columns, out_bytes = 4ul * rows * rows;
  void *gpu_x = nullptr, *gpu_out = nullptr, *arguments[] = {&gpu_x, &gpu_out, &rows, &columns};
  cudaError_t error = cudaMalloc(&gpu_x, x_bytes);
  if (!error) error = cudaMalloc(&gpu_out, out_bytes);
  if (!error) error = cudaMemcpy(gpu_x, x, x_bytes, cudaMemcpyHostToDevice);
  if (!error) error = cudaLaunchKernel(kernel, dim3(rows / 16, rows / 16), 32, arguments, 0, {});
  if (!error) error = cudaMemcpy(out, gpu_out, out_bytes, cudaMemcpyDeviceToHost);
  cudaFree(gpu_x);
  cudaFree(gpu_out);
  return error;
}

// Runs the first group that this GPU can load. `text` gets its name, or the error.
extern "C" int gram(const void* x, float* out, int rows, int columns, const char** text) {
  cudaError_t error = cudaSuccess;
  for (const auto& group : kGroups) {
    cudaFuncAttributes attributes;
    if ((error = cudaFuncGetAttributes(&attributes, group.kernel))) continue;
    *text = group.name;
    error = run(group.kernel, x, out, rows, columns);
    break;
  }
  if (error) *text = cudaGetErrorString(error);
  return error;
}
