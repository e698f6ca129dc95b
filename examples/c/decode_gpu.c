/* The same step on a GPU: captured once on its own stream, and replayed with other lengths. */
#include <cuda_runtime_api.h>

#include "step.h"

static void cuda(cudaError_t error) {
  if (error == cudaSuccess) return;
  fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
  exit(1);
}

int main(void) {
  static Step step;
  void* on_gpu;
  cudaStream_t stream;
  cuda(cudaMalloc(&on_gpu, sizeof step));
  cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  fatattn_attention_args args = describe(on_gpu, FATATTN_DEVICE_CUDA);
  args.call.stream = stream;

  fatattn_plan plan = {0};
  plan.struct_size = sizeof plan;
  check(fatattn_attention_query(&args, &plan));
  cuda(cudaMalloc(&args.call.workspace, plan.workspace_bytes));
  args.call.workspace_bytes = plan.workspace_bytes;

  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  check(fatattn_attention(&args));
  cuda(cudaStreamEndCapture(stream, &graph));
  cuda(cudaGraphInstantiate(&replay, graph, 0));

  int right = 1;
  for (int32_t length = 1; length <= kCapacity; length *= 8) {
    fill(&step, length);
    cuda(cudaMemcpyAsync(on_gpu, &step, sizeof step, cudaMemcpyHostToDevice, stream));
    cuda(cudaGraphLaunch(replay, stream));
    cuda(cudaMemcpyAsync(&step, on_gpu, sizeof step, cudaMemcpyDeviceToHost, stream));
    cuda(cudaStreamSynchronize(stream));
    right &= is_right(&step);
  }
  printf("%s: %s\n", plan.kernel, right ? "right" : "WRONG");
  return !right;
}
