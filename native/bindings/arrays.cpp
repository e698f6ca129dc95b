#include "bindings/arrays.h"

#include <list>

namespace bindings {
namespace {

fatattn_type type_of(const DLDataType& dtype) {
  constexpr struct {
    int code, bits;
    fatattn_type type;
  } kTypes[] = {
      {kDLBfloat, 16, FATATTN_BF16},     {kDLFloat, 16, FATATTN_F16},
      {kDLInt, 32, FATATTN_I32},         {kDLFloat, 32, FATATTN_F32},
      {kDLUInt, 8, FATATTN_U8},          {kDLInt, 64, FATATTN_I64},
      {kDLBool, 8, FATATTN_BOOL},        {kDLFloat8_e4m3fn, 8, FATATTN_E4M3},
      {kDLFloat8_e5m2, 8, FATATTN_E5M2},
  };
  for (const auto& known : kTypes) {
    if (dtype.code == known.code && dtype.bits == known.bits && dtype.lanes == 1) return known.type;
  }
  return 0;
}

void set_rank(const char* name, size_t rank, fatattn_tensor& tensor) {
  if (rank > FATATTN_MAX_RANK) refuse(name, " has ", rank, " axes; it may have up to 6");
  tensor.rank = int32_t(rank);
}

void read_dlpack(const char* name, const DLTensor& source, View& result) {
  result.device = device_of(name, source.device);
  fatattn_tensor& tensor = result.tensor;
  tensor.data = data_of(source);
  tensor.type = type_of(source.dtype);
  set_rank(name, source.ndim, tensor);
  read_axes(source, tensor.shape, tensor.strides);
}

void read_capsule(const char* name, nb::handle array, Use use, const ArrayKind& lead,
                  View& result) {
  const int device = exporter_device(name, array);
  const uintptr_t stream =
      device == kOnCpu ? 0 : nb::cast<uintptr_t>(lead.framework.attr("current_stream")(device));
  nb::object capsule =
      export_capsule(name, array, device, reinterpret_cast<void*>(stream), use != Use::kRead);
  const Exported exported = open_capsule(name, capsule, use != Use::kRead);
  read_dlpack(name, exported.tensor, result);
  result.is_writable = exported.is_writable;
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
  DLTensor exchanged;
  if (kind.exchange &&
      kind.exchange->dltensor_from_py_object_no_sync(array.ptr(), &exchanged) == 0) {
    read_dlpack(name, exchanged, result);
  } else {
    PyErr_Clear();  // the slower way gives the clearer error
    nb::object description = kind.framework.attr("describe")(name, array);
    if (description.is_none()) {
      read_capsule(name, array, use, lead, result);
    } else {
      read_description(name, nb::borrow<nb::tuple>(description), result);
    }
  }
  if (result.tensor.type == 0) helper("fatattn._errors", "refuse_dtype")(name, array);
  return result;
}

}  // namespace bindings
