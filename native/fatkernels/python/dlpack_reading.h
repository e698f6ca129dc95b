// Reads the arrays of any Python framework through DLPack.
#pragma once

#include <nanobind/nanobind.h>

#include "fatkernels/python/dlpack/dlpack.h"
#include "fatkernels/runtime/error.h"

namespace fk::python {

namespace nb = nanobind;

constexpr int kOnCpu = -1;

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  throw nb::value_error(concat(parts...).c_str());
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
inline int device_of(const char* name, DLDevice device) {
  const DLDeviceType type = device.device_type;
  if (type == kDLCUDA || type == kDLCUDAManaged) return device.device_id;
  if (type != kDLCPU && type != kDLCUDAHost) refuse(name, " is on neither the CPU nor a CUDA GPU");
  return kOnCpu;
}

// The same, before an array is exported.
inline int exporter_device(const char* name, nb::handle array) {
  const nb::object where = array.attr("__dlpack_device__")();
  return device_of(name, {DLDeviceType(nb::cast<int>(where[0])), nb::cast<int>(where[1])});
}

inline std::string place_of(int device) {
  return device == kOnCpu ? "the CPU" : concat("GPU ", device);
}

[[noreturn, gnu::cold, gnu::noinline]] inline void refuse_device(const char* name, int device,
                                                                 const char* lead_name,
                                                                 int lead_device) {
  refuse(name, " is on ", place_of(device), ", but ", lead_name, " is on ", place_of(lead_device));
}

inline void expect_same_device(const char* name, int device, const char* lead_name,
                               int lead_device) {
  if (device != lead_device) refuse_device(name, device, lead_name, lead_device);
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

// A capsule whose contents are ready on `stream`.
inline nb::object export_capsule(const char* name, nb::handle array, int device, void* stream,
                                 bool is_written) {
  using namespace nb::literals;
  const nb::object dlpack = array.attr("__dlpack__"), version = nb::make_tuple(1, 0);
  nb::dict where;
  // To DLPack, 1 is the legacy default stream.
  if (device != kOnCpu) where["stream"] = stream ? reinterpret_cast<uintptr_t>(stream) : 1;
  try {
    return dlpack("max_version"_a = version, "copy"_a = false, **where);
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_TypeError)) return dlpack(**where);  // from before DLPack 1.0
    if (!error.matches(PyExc_BufferError)) throw;
    if (!is_written && device == kOnCpu) return dlpack("max_version"_a = version);
    refuse(name, " cannot be used in place: ", nb::str(error.value()).c_str());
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
    refuse(name, " was exported as DLPack ", managed->version.major,
           ", but " FK_LIBRARY " reads version 1");
  }
  // A GPU would still be reading the copy when it is freed.
  if (managed->flags & DLPACK_FLAG_BITMASK_IS_COPIED &&
      (is_written || device_of(name, managed->dl_tensor.device) != kOnCpu)) {
    refuse(name, " was exported as a copy, but " FK_LIBRARY " must use it in place");
  }
  return {managed->dl_tensor, !(managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY)};
}

}  // namespace fk::python
