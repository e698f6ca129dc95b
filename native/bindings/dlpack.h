// The parts of DLPack 1.3's ABI that nanobind does not declare.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace bindings::dlpack {

using Tensor = nanobind::dlpack::dltensor;

enum DeviceType { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };
enum TypeCode { kInt = 0, kUInt = 1, kFloat = 2, kBfloat = 4, kBool = 6, kE4m3 = 10, kE5m2 = 12 };
constexpr uint64_t kReadOnlyFlag = 1, kIsCopiedFlag = 2;

struct Version {
  uint32_t major, minor;
};

struct ManagedTensor {
  Version version;
  void* context;
  void (*deleter)(ManagedTensor*);
  uint64_t flags;
  Tensor tensor;
};

// A type's `__dlpack_c_exchange_api__`: arrays and the stream without calling Python.
struct ExchangeApi {
  Version version;
  const ExchangeApi* older;
  void* allocate;
  void* managed_from_object;
  void* object_from_managed;
  int (*view_object)(void* object, Tensor* out);  // may be null
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

}  // namespace bindings::dlpack
