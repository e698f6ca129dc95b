#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "fatkernels/ptx/portable.h"
#include "fatkernels/runtime/driver_errors.h"
#include "fatkernels/runtime/gpu.h"

namespace fk::gpu {
namespace {

constexpr int64_t kMostGridColumns = INT32_MAX;

void check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  fail(Status::kDevice, "CUDA failed while ", doing, ": ", cudaGetErrorString(error), " (",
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
    fail(Status::kDevice, "CUDA failed while ", doing, ": ", text, " (", int(result), ")");
  }

 private:
  template <class Function>
  static void find(Function*& function, const char* name) {
    void* address = nullptr;
    gpu::check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableLegacyStream),
               "looking up the driver");
    if (!address) fail(Status::kDriver, "the NVIDIA driver lacks ", name, "; update it");
    function = reinterpret_cast<Function*>(address);
  }
};

struct LoadedKernel {
  std::atomic<CUkernel> handle{nullptr};  // set last
  bool has_pdl = false;
  mutable std::atomic<bool> has_large_clusters{false};
};

struct DeviceState {
  Device description;
  std::mutex loading;
  std::vector<LoadedKernel> kernels[size_t(Group::kCount)];  // by variant

  DeviceState() {
    for (size_t group = 0; group < std::size(kernels); ++group)
      kernels[group] = std::vector<LoadedKernel>(this_build().groups[group].variants.count);
  }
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
      fail(Status::kDriver, "the NVIDIA driver gave no GPU: ", cudaGetErrorString(error),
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

// Among the entries of its group.
int index_of(const Launch& launch) {
  const KernelGroup& group = this_build()[launch.group];
  const int index = launch.variant - group.variants.first;
  if (index < 0 || index >= group.variants.count)
    fail(Status::kNoKernel, "the group ", group.name, " has no variant ", launch.variant);
  return index;
}

const void* entry_of(const Launch& launch) {
  return this_build()[launch.group].variants.entries[index_of(launch)];
}

const LoadedKernel& load(int ordinal, const Launch& launch) {
  DeviceState& state = machine().devices[ordinal];
  LoadedKernel& kernel = state.kernels[size_t(launch.group)][index_of(launch)];
  if (kernel.handle.load(std::memory_order_acquire)) return kernel;

  const std::lock_guard lock(state.loading);
  if (kernel.handle.load(std::memory_order_relaxed)) return kernel;
  const Driver& driver = machine().driver;
  cudaKernel_t handle;
  check(cudaGetKernel(&handle, entry_of(launch)), "loading a kernel");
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
  kernel.has_pdl = source_arch >= 90;
  kernel.handle.store(handle, std::memory_order_release);
  return kernel;
}

void grant_large_clusters(int ordinal, const LoadedKernel& kernel) {
  if (kernel.has_large_clusters.load(std::memory_order_acquire)) return;
  const Driver& driver = machine().driver;
  driver.check(driver.set_kernel_attribute(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1,
                                           kernel.handle, ordinal),
               "granting a kernel large clusters");
  kernel.has_large_clusters.store(true, std::memory_order_release);
}

}  // namespace

int device_count() { return machine().count; }

const Device& device(int ordinal) {
  if (ordinal < 0 || ordinal >= device_count()) {
    fail(Status::kDriver, "call.device_ordinal is ", ordinal, ", but this process sees ",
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

TensorMap map_for_tma(const TmaArray& array, int box_rows) {
  cuuint64_t sizes[4], strides[3];
  std::copy_n(array.sizes, 4, sizes);
  std::copy_n(array.strides, 3, strides);
  for (int axis = 0; axis < 3; ++axis) {
    if (strides[axis]) continue;
    sizes[axis + 1] = 1;
    strides[axis] = 16;
  }
  const cuuint32_t box[] = {64, cuuint32_t(box_rows), 1, 1}, steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const Driver& driver = machine().driver;
  driver.check(
      driver.encode_map(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, array.data, sizes, strides, box,
                        steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describing an array for TMA");
  return bit_cast<TensorMap>(map);
}

// Contexts are saved, not devices: going back to "device 0" would create a context there.
Stream::Stream(int ordinal, void* handle, bool allows_pdl)
    : ordinal_(ordinal), handle_(handle), allows_pdl_(allows_pdl) {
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
  const Grid& grid = launch.grid;
  if (grid.blocks() == 0) return;
  const LoadedKernel& kernel = load(ordinal_, launch);
  if (launch.cluster > kPortableCluster) grant_large_clusters(ordinal_, kernel);
  if (observer_) observer_->before_launch();
  const int64_t folds = grid.blocks() == grid.x ? ceil_div(grid.x, kMostGridColumns) : 1;
  CUlaunchAttribute attributes[2] = {};
  CUlaunchConfig config{};
  config.gridDimX = unsigned(ceil_div(grid.x, folds));
  config.gridDimY = unsigned(grid.y * folds);
  config.gridDimZ = grid.z;
  config.blockDimX = launch.threads;
  config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = launch.shared_bytes;
  config.hStream = static_cast<CUstream>(handle_);
  config.attrs = attributes;
  if (launch.pdl && allows_pdl_ && kernel.has_pdl) {
    CUlaunchAttribute& pdl = attributes[config.numAttrs++];
    pdl.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    pdl.value.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster > 1) {
    CUlaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {unsigned(launch.cluster), 1, 1};
  }
  void* arguments[] = {const_cast<void*>(params)};
  const Driver& driver = machine().driver;
  const auto function = reinterpret_cast<CUfunction>(kernel.handle.load(std::memory_order_relaxed));
  driver.check(driver.launch(&config, function, arguments, nullptr), "launching a kernel");
}

void Stream::launch_by_host(const Launch& launch, const void* params) {
  const auto launcher = reinterpret_cast<Launcher>(entry_of(launch));
  if (observer_) observer_->before_launch();
  check(cudaError_t(launcher(params, handle_)), "launching a kernel");
}

void Stream::synchronize() {
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(handle_)), "waiting for the GPU");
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

}  // namespace fk::gpu
