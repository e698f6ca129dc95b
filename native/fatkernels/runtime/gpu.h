// The run time's only contact with CUDA. A build without CUDA has gpu_none.cpp behind this.
#pragma once

#include "fatkernels/ptx/tensor_map.h"
#include "fatkernels/runtime/plan.h"

namespace fk::gpu {

// These throw an error that says what was found and what to do.
int device_count();
const Device& device(int ordinal);

// As CUDA versions, such as 13000; zero when absent.
int driver_version();
int runtime_version();

// Four axes of 16-bit elements, innermost first. An axis whose stride is zero gets one entry.
struct TmaArray {
  void* data;
  int64_t sizes[4];
  int64_t strides[3];  // in bytes, of all but the first axis
};

// For TMA copies of 64 elements by `box_rows` of the second axis, in the 128-byte swizzle.
TensorMap map_for_tma(const TmaArray& array, int box_rows);

class LaunchObserver {
 public:
  // After the kernel has been loaded.
  virtual void before_launch() = 0;

 protected:
  ~LaunchObserver() = default;
};

// Makes a GPU current for its own lifetime, and queues work on one of its streams.
class Stream {
 public:
  // Without `allows_pdl`, every kernel waits for the one before it.
  Stream(int ordinal, void* handle, bool allows_pdl);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  // The kernel takes one struct.
  void launch(const Launch& launch, const void* params);

  // For a variant that is host code, and gives a cudaError_t.
  using Launcher = int (*)(const void* params, void* stream);
  void launch_by_host(const Launch& launch, const void* params);

  void synchronize();

  // Waits for the stream.
  void read(void* host, const void* device_memory, size_t bytes);

  int ordinal() const { return ordinal_; }
  void* handle() const { return handle_; }

  void attach(LaunchObserver& observer) { observer_ = &observer; }

 private:
  int ordinal_;
  void* handle_;
  bool allows_pdl_;
  bool has_switched_ = false;
  void* previous_context_ = nullptr;
  LaunchObserver* observer_ = nullptr;
};

}  // namespace fk::gpu
