// Reads the arrays of any Python framework through DLPack.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "fatkernels/python/dlpack/dlpack.h"

namespace fk::python {

namespace nb = nanobind;

constexpr int kOnCpu = -1;

[[noreturn]] inline void refuse(const char* name, const std::string& cause) {
  throw nb::value_error((name + cause).c_str());
}

// A type's table for arrays and streams without calling Python; null if it has none that serves.
inline const DLPackExchangeAPI* find_exchange(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  const auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return api && api->dltensor_from_py_object_no_sync ? api : nullptr;
}

// A GPU's ordinal, or kOnCpu.
inline int device_of(const char* name, const DLTensor& tensor) {
  const DLDeviceType type = tensor.device.device_type;
  if (type == kDLCUDA || type == kDLCUDAManaged) return tensor.device.device_id;
  if (type != kDLCPU && type != kDLCUDAHost) refuse(name, " is on neither the CPU nor a CUDA GPU");
  return kOnCpu;
}

inline void* data_of(const DLTensor& tensor) {
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

// Each array takes `ndim` entries.
inline void read_axes(const DLTensor& tensor, int64_t* shape, int64_t* byte_strides) {
  int64_t compact = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; compact *= tensor.shape[axis--]) {
    shape[axis] = tensor.shape[axis];
    byte_strides[axis] = (tensor.strides ? tensor.strides[axis] : compact) * tensor.dtype.bits / 8;
  }
}

struct Exported {
  const DLTensor& tensor;
  bool is_writable;
};

// The capsule is left unconsumed, so it frees the tensor when it is dropped.
inline Exported open_capsule(const char* name, nb::handle capsule, bool is_written) {
  if (!PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) {
    const void* tensor = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    if (!tensor) throw nb::python_error();
    return {static_cast<const DLManagedTensor*>(tensor)->dl_tensor, true};
  }
  const auto* managed = static_cast<const DLManagedTensorVersioned*>(
      PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (managed->version.major != DLPACK_MAJOR_VERSION) {
    refuse(name, " was exported as DLPack " + std::to_string(managed->version.major) +
                     ", but " FK_LIBRARY " reads version 1");
  }
  // A GPU would still be reading the copy when it is freed.
  if (managed->flags & DLPACK_FLAG_BITMASK_IS_COPIED &&
      (is_written || device_of(name, managed->dl_tensor) != kOnCpu)) {
    refuse(name, " was exported as a copy, but " FK_LIBRARY " must use it in place");
  }
  return {managed->dl_tensor, !(managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY)};
}

}  // namespace fk::python
