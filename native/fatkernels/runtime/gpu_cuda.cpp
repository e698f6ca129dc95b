#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "fatkernels/runtime/driver_errors.h"
#include "fatkernels/runtime/gpu.h"

namespace fatattn::gpu {
namespace {

constexpr int kMostVariants = 32;
constexpr int64_t kMostGridColumns = INT32_MAX;

void check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  fail(FATATTN_ERROR_DEVICE, "CUDA failed while ", doing, ": ", cudaGetErrorString(error), " (",
       cudaGetErrorName(error), ")");
}

// Launches go straight to the driver, which is quicker than through the runtime. Its functions are
// looked up, not linked, so that the library loads on a machine that has none.
struct Driver {
  decltype(&cuGetErrorString) error_string;
  decltype(&cuCtxGetCurrent) current_context;
  decltype(&cuCtxSetCurrent) set_context;
  CUresult (*context_device)(CUdevice*);
  decltype(&cuKernelGetAttribute) kernel_attribute;
  decltype(&cuKernelSetAttribute) set_kernel_attribute;
  decltype(&cuLaunchKernelEx) launch;
  decltype(&cuTensorMapEncodeTiled) encode_map;

  Driver() {
    find(error_string, "cuGetErrorString");
    find(current_context, "cuCtxGetCurrent");
    find(set_context, "cuCtxSetCurrent");
    find(context_device, "cuCtxGetDevice");
    find(kernel_attribute, "cuKernelGetAttribute");
    find(set_kernel_attribute, "cuKernelSetAttribute");
    find(launch, "cuLaunchKernelEx");
    find(encode_map, "cuTensorMapEncodeTiled");
  }

  void check(CUresult result, const char* doing) const {
    if (result == CUDA_SUCCESS) return;
    const char* text = "unknown error";
    error_string(result, &text);
    fail(FATATTN_ERROR_DEVICE, "CUDA failed while ", doing, ": ", text, " (", int(result), ")");
  }

 private:
  template <class Function>
  static void find(Function*& function, const char* name) {
    void* address = nullptr;
    gpu::check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableLegacyStream),
               "looking up the driver");
    if (!address) fail(FATATTN_ERROR_DRIVER, "the NVIDIA driver lacks ", name, "; update it");
    function = reinterpret_cast<Function*>(address);
  }
};

struct LoadedKernel {
  std::atomic<CUkernel> handle{nullptr};  // set last
  bool can_overlap = false;
};

struct DeviceState {
  Device description;
  std::mutex loading;
  LoadedKernel kernels[size_t(Group::kCount)][kMostVariants];
};

// Describes every GPU once. None of this creates a context.
struct Machine {
  int count = find_devices();
  Driver driver;
  std::unique_ptr<DeviceState[]> devices{new DeviceState[count]};

  Machine() {
    const char* jit = std::getenv("CUDA_FORCE_PTX_JIT");
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      cudaDeviceProp card;
      check(cudaGetDeviceProperties(&card, ordinal), "describing a GPU");
      devices[ordinal].description = {card.name,
                                      10 * card.major + card.minor,
                                      card.multiProcessorCount,
                                      int(card.sharedMemPerBlockOptin),
                                      int(card.sharedMemPerMultiprocessor),
                                      jit && std::atoi(jit) == 1};
      devices[ordinal].description.driver = driver_version();
    }
  }

 private:
  static int find_devices() {
    check_driver_version(driver_version(), runtime_version());
    int found = 0;
    if (const cudaError_t error = cudaGetDeviceCount(&found)) {
      fail(FATATTN_ERROR_DRIVER, "the NVIDIA driver gave no GPU: ", cudaGetErrorString(error),
           ". Check nvidia-smi and CUDA_VISIBLE_DEVICES, and do not fork after using CUDA.");
    }
    return found;
  }
};

// Never destroyed: another thread may still be in a call while the process exits.
Machine& machine() {
  static Machine* const instance = new Machine;
  return *instance;
}

const LoadedKernel& load(int ordinal, const Launch& launch) {
  DeviceState& state = machine().devices[ordinal];
  LoadedKernel& kernel = state.kernels[size_t(launch.group)][launch.variant];
  if (kernel.handle.load(std::memory_order_acquire)) return kernel;

  const std::lock_guard lock(state.loading);
  if (kernel.handle.load(std::memory_order_relaxed)) return kernel;
  const Driver& driver = machine().driver;
  cudaKernel_t handle;
  check(cudaGetKernel(&handle, this_build()[launch.group].kernel(launch.variant)),
        "loading a kernel");
  int static_bytes, source_arch;
  driver.check(
      driver.kernel_attribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle, ordinal),
      "loading a kernel");
  driver.check(
      driver.kernel_attribute(&source_arch, CU_FUNC_ATTRIBUTE_PTX_VERSION, handle, ordinal),
      "loading a kernel");
  driver.check(driver.set_kernel_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                           state.description.shared_bytes_per_block - static_bytes,
                                           handle, ordinal),
               "granting a kernel its shared memory");
  // Older source has no wait for the previous kernel, whichever card it was then compiled for.
  kernel.can_overlap = source_arch >= 90;
  kernel.handle.store(handle, std::memory_order_release);
  return kernel;
}

}  // namespace

int device_count() { return machine().count; }

const Device& device(int ordinal) {
  if (ordinal < 0 || ordinal >= device_count()) {
    fail(FATATTN_ERROR_DRIVER, "call.device_ordinal is ", ordinal, ", but this process sees ",
         device_count(), " GPU(s)");
  }
  return machine().devices[ordinal].description;
}

int driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

int runtime_version() { return CUDART_VERSION; }

TensorMap map_rows(const Rows& rows, int64_t outers, int64_t tokens, int heads, int box_tokens) {
  cuuint64_t sizes[] = {cuuint64_t(rows.layout.channels), cuuint64_t(tokens), cuuint64_t(heads),
                        cuuint64_t(outers)};
  cuuint64_t strides[] = {cuuint64_t(rows.token_stride), cuuint64_t(rows.head_stride),
                          cuuint64_t(rows.outer_stride)};
  for (int axis = 0; axis < 3; ++axis) {
    if (strides[axis]) continue;
    sizes[axis + 1] = 1;
    strides[axis] = 16;
  }
  const cuuint32_t box[] = {kSlabChannels, cuuint32_t(box_tokens), 1, 1}, steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const Driver& driver = machine().driver;
  driver.check(
      driver.encode_map(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, rows.data, sizes, strides, box,
                        steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describing an array for TMA");
  return bit_cast<TensorMap>(map);
}

// Contexts are saved, not devices: going back to "device 0" would create a context there.
Stream::Stream(int ordinal, void* stream, bool may_overlap)
    : ordinal_(ordinal), handle_(stream), may_overlap_(may_overlap) {
  const Driver& driver = machine().driver;
  CUdevice current;
  if (driver.context_device(&current) == CUDA_SUCCESS && current == ordinal) return;
  CUcontext previous;
  driver.check(driver.current_context(&previous), "reading the current context");
  previous_context_ = previous;
  check(cudaSetDevice(ordinal), "selecting the GPU");
  has_switched_ = true;
}

Stream::~Stream() {
  if (has_switched_) machine().driver.set_context(static_cast<CUcontext>(previous_context_));
}

void Stream::launch(const Launch& launch, const void* params) {
  if (launch.blocks == 0) return;
  const LoadedKernel& kernel = load(ordinal_, launch);
  if (probe_) probe_->start();
  CUlaunchAttribute overlap{};
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{};
  config.gridDimY = unsigned(ceil_div(launch.blocks, kMostGridColumns));
  config.gridDimX = unsigned(ceil_div(launch.blocks, config.gridDimY));
  config.blockDimX = launch.threads;
  config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = launch.shared_bytes;
  config.hStream = static_cast<CUstream>(handle_);
  config.attrs = &overlap;
  config.numAttrs = may_overlap_ && kernel.can_overlap;
  void* arguments[] = {const_cast<void*>(params)};
  const Driver& driver = machine().driver;
  const auto function = reinterpret_cast<CUfunction>(kernel.handle.load(std::memory_order_relaxed));
  driver.check(driver.launch(&config, function, arguments, nullptr), "launching a kernel");
}

void Stream::launch(Group group, int variant, const Tcgen05Params& params) {
  const auto launcher = reinterpret_cast<Tcgen05Launcher>(this_build()[group].kernel(variant));
  if (probe_) probe_->start();
  check(cudaError_t(launcher(params, handle_)), "launching a kernel");
}

void Stream::read(void* host, const void* device_memory, size_t bytes) {
  const auto stream = static_cast<cudaStream_t>(handle_);
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture), "validating indices");
  if (capture != cudaStreamCaptureStatusNone) {
    bad_value("validate synchronises, so it cannot be on while a graph is being captured");
  }
  check(cudaMemcpyAsync(host, device_memory, bytes, cudaMemcpyDeviceToHost, stream),
        "validating indices");
  check(cudaStreamSynchronize(stream), "validating indices");
}

}  // namespace fatattn::gpu
