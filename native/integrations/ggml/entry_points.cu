// The three functions through which ggml's CUDA back end reaches attention. adapter.cmake gives
// ggml's own definitions other names, or leaves them out.
#include "ggml-cuda/fattn.cuh"
#include "routing.h"

#ifdef FATATTN_GGML_ONLY
static void stock_flash_attn_ext(ggml_backend_cuda_context&, ggml_tensor*) {
  GGML_ABORT("fatattn: ggml ran an attention node that this GPU does not support");
}
static bool stock_flash_attn_ext_supported(int, const ggml_tensor*) { return false; }
static size_t stock_flash_attn_ext_get_alloc_size(int, const ggml_tensor* node) {
  return ggml_nbytes(node);
}
#else
decltype(ggml_cuda_flash_attn_ext) stock_flash_attn_ext;
decltype(ggml_cuda_flash_attn_ext_supported) stock_flash_attn_ext_supported;
decltype(ggml_cuda_flash_attn_ext_get_alloc_size) stock_flash_attn_ext_get_alloc_size;
#endif

namespace {

fatattn_call call_on(int device) {
  fatattn_call call{};
  call.device_type = FATATTN_DEVICE_CUDA;
  call.device_ordinal = ggml_cuda_info().devices[device].physical_device;
  return call;
}

fatattn_ggml::Route route_on(int device, const ggml_tensor* node) {
  return fatattn_ggml::route(*node, call_on(device), stock_flash_attn_ext_supported(device, node));
}

}  // namespace

bool ggml_cuda_flash_attn_ext_supported(int device, const ggml_tensor* node) {
  if (stock_flash_attn_ext_supported(device, node)) return true;
  const fatattn_ggml::Route route = route_on(device, node);
  if (!route.is_ours) log_once(route);  // it will never reach the function that runs nodes
  return route.is_ours;
}

size_t ggml_cuda_flash_attn_ext_get_alloc_size(int device, const ggml_tensor* node) {
  return route_on(device, node).is_ours ? ggml_nbytes(node)
                                        : stock_flash_attn_ext_get_alloc_size(device, node);
}

void ggml_cuda_flash_attn_ext(ggml_backend_cuda_context& context, ggml_tensor* node) {
  const fatattn_ggml::Route route = route_on(context.device, node);
  log_once(route);
  if (!route.is_ours) return stock_flash_attn_ext(context, node);

  // Concurrent branches of a graph each have a pool and a stream, so neither is kept.
  ggml_cuda_set_device(context.device);
  ggml_cuda_pool_alloc<char> workspace(context.pool());
  fatattn_call call = call_on(context.device);
  call.stream = context.stream();
  call.workspace_bytes = route.workspace_bytes;
  if (route.workspace_bytes) call.workspace = workspace.alloc(route.workspace_bytes);
  fatattn_ggml::run(*node, call);
}
