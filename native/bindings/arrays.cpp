#include "bindings/arrays.h"

#include <list>

namespace bindings {
namespace {

[[noreturn]] void refuse(const char* name, const std::string& cause) {
  throw nb::value_error((name + cause).c_str());
}

const dlpack::ExchangeApi* find_exchange(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  auto* api = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (api && api->version.major != 1) api = api->older;
  return api && api->view_object ? api : nullptr;
}

fatattn_type type_of(const nb::dlpack::dtype& dtype) {
  constexpr struct {
    int code, bits;
    fatattn_type type;
  } kTypes[] = {
      {dlpack::kBfloat, 16, FATATTN_BF16}, {dlpack::kFloat, 16, FATATTN_F16},
      {dlpack::kInt, 32, FATATTN_I32},     {dlpack::kFloat, 32, FATATTN_F32},
      {dlpack::kUInt, 8, FATATTN_U8},      {dlpack::kInt, 64, FATATTN_I64},
      {dlpack::kBool, 8, FATATTN_BOOL},    {dlpack::kE4m3, 8, FATATTN_E4M3},
      {dlpack::kE5m2, 8, FATATTN_E5M2},
  };
  for (const auto& known : kTypes) {
    if (dtype.code == known.code && dtype.bits == known.bits && dtype.lanes == 1) return known.type;
  }
  return 0;
}

void set_rank(const char* name, size_t rank, fatattn_tensor& tensor) {
  if (rank > FATATTN_MAX_RANK)
    refuse(name, " has " + std::to_string(rank) + " axes; it may have up to 6");
  tensor.rank = int32_t(rank);
}

void read_dlpack(const char* name, const dlpack::Tensor& source, View& result) {
  const int device_type = source.device.device_type;
  if (device_type == dlpack::kCuda || device_type == dlpack::kCudaManaged) {
    result.device = source.device.device_id;
  } else if (device_type != dlpack::kCpu && device_type != dlpack::kCudaHost) {
    refuse(name, " is on neither the CPU nor a CUDA GPU");
  }
  fatattn_tensor& tensor = result.tensor;
  tensor.data = static_cast<char*>(source.data) + source.byte_offset;
  tensor.type = type_of(source.dtype);
  set_rank(name, source.ndim, tensor);
  int64_t compact = 1;
  for (int axis = source.ndim - 1; axis >= 0; compact *= source.shape[axis--]) {
    tensor.shape[axis] = source.shape[axis];
    tensor.strides[axis] =
        (source.strides ? source.strides[axis] : compact) * source.dtype.bits / 8;
  }
}

// The capsule is left unconsumed, so it frees the tensor when it is dropped.
void read_capsule(const char* name, nb::object capsule, Use use, View& result) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) {
    const auto* managed = static_cast<const dlpack::ManagedTensor*>(
        PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (managed->version.major != 1) {
      refuse(name, " was exported as DLPack " + std::to_string(managed->version.major) +
                       ", but fatattn reads version 1");
    }
    result.is_writable = !(managed->flags & dlpack::kReadOnlyFlag);
    read_dlpack(name, managed->tensor, result);
    // A GPU would still be reading the copy when it is freed.
    if (managed->flags & dlpack::kIsCopiedFlag && (use != Use::kRead || result.device != kOnCpu))
      refuse(name, " was exported as a copy, but fatattn must use it in place");
  } else {
    const void* tensor = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    if (!tensor) throw nb::python_error();
    read_dlpack(name, *static_cast<const dlpack::Tensor*>(tensor), result);
  }
  result.owner = std::move(capsule);
}

// A Description of fatattn/_frameworks.py.
void read_description(const char* name, const nb::tuple& fields, View& result) {
  fatattn_tensor& tensor = result.tensor;
  tensor.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(fields[0]));
  tensor.type = nb::cast<fatattn_type>(fields[1]);
  const nb::tuple shape = fields[2], strides = fields[3];
  set_rank(name, shape.size(), tensor);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = nb::cast<int64_t>(shape[axis]);
    tensor.strides[axis] = nb::cast<int64_t>(strides[axis]);
  }
  result.device = nb::cast<int>(fields[4]);
  result.is_writable = nb::cast<bool>(fields[5]);
}

// Whether a PyTorch tensor may be more than its memory says: it has a gradient or a tangent, or is
// lazily negated.
bool may_be_lazy(const ArrayKind& kind, nb::handle tensor) {
  static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad"),
                          is_neg = PyUnicode_InternFromString("is_neg"),
                          level = PyUnicode_InternFromString("_current_level");
  return nb::getattr(tensor, requires_grad).is(Py_True) || tensor.attr(is_neg)().is(Py_True) ||
         nb::cast<int>(nb::getattr(kind.forward_ad, level, nb::int_(0))) >= 0;
}

}  // namespace

nb::object helper(const char* module, const char* name) {
  return nb::module_::import_(module).attr(name);
}

std::string class_name(nb::handle object) { return nb::inst_name(object).c_str(); }

const ArrayKind& kind_of(nb::handle array) {
  // Guarded by the GIL. Never destroyed, as that would happen after the interpreter has gone.
  static auto& kinds = *new std::list<ArrayKind>;
  for (const ArrayKind& kind : kinds) {
    if (kind.type.is(array.type())) return kind;
  }
  ArrayKind kind;
  kind.type = nb::borrow(array.type());
  kind.framework = helper("fatattn._frameworks", "framework_of")(array);
  if (!kind.framework.is_none()) {
    kind.shortcuts = kind.framework.attr("shortcuts");
    if (nb::object module = kind.framework.attr("forward_ad"); !module.is_none())
      kind.forward_ad = std::move(module);
    if (nb::cast<bool>(kind.framework.attr("uses_exchange_api"))) {
      kind.exchange = find_exchange(kind.type);
    }
  }
  return kinds.emplace_back(std::move(kind));
}

View view(const char* name, nb::handle array, Use use, const ArrayKind& lead) {
  const ArrayKind& kind = kind_of(array);
  if (kind.framework.is_none()) {
    const std::string message =
        std::string(name) + " must be a NumPy, PyTorch or CuPy array, not " + class_name(array);
    throw nb::type_error(message.c_str());
  }

  View result;
  if (kind.forward_ad && use != Use::kNew && may_be_lazy(kind, array)) {
    array = result.owner = kind.framework.attr("resolve")(name, array, use == Use::kWritten);
  }
  dlpack::Tensor exchanged;
  if (kind.exchange && kind.exchange->view_object(array.ptr(), &exchanged) == 0) {
    read_dlpack(name, exchanged, result);
  } else {
    PyErr_Clear();  // the slower way gives the clearer error
    nb::object description = kind.framework.attr("describe")(name, array);
    if (description.is_none()) {
      read_capsule(name,
                   kind.framework.attr("export")(name, array, use != Use::kRead, lead.framework),
                   use, result);
    } else {
      read_description(name, nb::borrow<nb::tuple>(description), result);
    }
  }
  if (result.tensor.type == 0) helper("fatattn._errors", "refuse_dtype")(name, array);
  return result;
}

}  // namespace bindings
