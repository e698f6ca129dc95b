#include "bindings/call.h"

#include <algorithm>
#include <cstring>

namespace bindings {
namespace {

constexpr size_t kExplanationBytes = 8192;

constexpr struct {
  DLDataType dlpack;
  fatattn_type own;
} kTypes[] = {
    {{kDLBfloat, 16, 1}, FATATTN_BF16},     {{kDLFloat, 16, 1}, FATATTN_F16},
    {{kDLInt, 32, 1}, FATATTN_I32},         {{kDLFloat, 32, 1}, FATATTN_F32},
    {{kDLUInt, 8, 1}, FATATTN_U8},          {{kDLInt, 64, 1}, FATATTN_I64},
    {{kDLBool, 8, 1}, FATATTN_BOOL},        {{kDLFloat8_e4m3fn, 8, 1}, FATATTN_E4M3},
    {{kDLFloat8_e5m2, 8, 1}, FATATTN_E5M2},
};

// Both give zeros for a type that fatattn lacks.
fatattn_type own_type(DLDataType type) {
  for (const auto& [dlpack, own] : kTypes) {
    if (std::memcmp(&type, &dlpack, sizeof type) == 0) return own;
  }
  return 0;
}

DLDataType dlpack_type(fatattn_type type) {
  for (const auto& [dlpack, own] : kTypes) {
    if (type == own) return dlpack;
  }
  return {};
}

// Its `own` is the type's Framework, or None if the type is not an array.
const ArrayKind& framework_kind(nb::handle array) {
  ArrayKind& kind = kind_of(array);
  if (kind.own) return kind;
  kind.own = helper("fatattn._frameworks", "framework_of")(array);
  if (kind.own.is_none() || !nb::cast<bool>(kind.own.attr("uses_exchange_api")))
    kind.exchange = nullptr;
  return kind;
}

[[noreturn, gnu::cold]] void refuse_type(const char* name, const char* expected, nb::handle given) {
  throw nb::type_error(
      fk::concat(name, " must be ", expected, ", not ", nb::inst_name(given).c_str()).c_str());
}

int64_t element_bytes(fatattn_type type) {
  if (type == FATATTN_I64) return 8;
  return type == FATATTN_I32 ? 4 : type >= FATATTN_U8 ? 1 : fatattn_row_bytes(type, 1);
}

// The size in bytes of a contiguous tensor; -1 for any other.
int64_t contiguous_bytes(const fatattn_tensor& tensor) {
  int64_t bytes = element_bytes(tensor.type);
  for (int axis = tensor.rank - 1; axis >= 0; bytes *= tensor.shape[axis--]) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != bytes) return -1;
  }
  return bytes;
}

}  // namespace

nb::object helper(const char* module, const char* name) {
  return nb::module_::import_(module).attr(name);
}

bool is_array(nb::handle value) { return !framework_kind(value).own.is_none(); }

void check(fatattn_status status) {
  if (status == FATATTN_OK) return;
  const char* message = fatattn_last_error();
  helper("fatattn._errors", "raise_status")(status, nb::bytes(message));
}

Call::Call(const char* lead_name, nb::handle lead, nb::handle options)
    : fk::python::Call(FATATTN_MAX_RANK), lead_(lead), lead_tensor_(input(lead_name, lead)) {
  const bool is_on_cpu = device() == kOnCpu;
  call_.device_type = is_on_cpu ? FATATTN_DEVICE_CPU : FATATTN_DEVICE_CUDA;
  call_.device_ordinal = is_on_cpu ? 0 : device();
  call_.stream = stream();
  plan_.struct_size = offsetof(fatattn_plan, kernel);  // naming the kernel takes time
  if (options.is_none()) return;

  static const nb::handle request_name = PyUnicode_InternFromString("_request");
  const nb::object found = nb::getattr(options, request_name, nb::none());
  if (found.is_none()) refuse_type("options", "fatattn.Options", options);
  const auto request = nb::cast<nb::tuple>(found);  // a Request of fatattn/_options.py
  const auto packed = nb::cast<nb::bytes>(request[0]);
  std::memcpy(&options_, packed.c_str(), std::min(packed.size(), sizeof(options_)));
  call_.options = &options_;
  if (!nb::cast<bool>(request[1])) return;
  plan_.struct_size = sizeof(plan_);
  explanation_.resize(kExplanationBytes);
  plan_.explanation = explanation_.data();
  plan_.explanation_bytes = explanation_.size();
  if (const int model = nb::cast<int>(request[2])) {
    call_.device_type = FATATTN_DEVICE_CUDA_MODEL;
    call_.device_ordinal = model;
  }
}

fatattn_tensor Call::adopt(const char* name, nb::handle array, Use use) {
  const ArrayKind& kind = framework_kind(array);
  if (kind.own.is_none()) refuse_type(name, "a NumPy, PyTorch or CuPy array", array);
  const fk::ArrayView view = read(name, array, kind, use);
  fatattn_tensor tensor{view.data, own_type(view.type), view.rank, {}, {}};
  if (tensor.type == 0) helper("fatattn._errors", "refuse_dtype")(name, array);
  for (int axis = 0; axis < view.rank; ++axis) {
    tensor.shape[axis] = view.shape[axis];
    tensor.strides[axis] = view.strides[axis];
  }
  return tensor;
}

// From a Description of fatattn/_frameworks.py.
bool Call::describe(nb::handle array, const ArrayKind& kind, Use use, fk::ArrayView& view) {
  const nb::object description = kind.own.attr("describe")(view.name, array);
  if (description.is_none()) return false;
  const auto fields = nb::borrow<nb::tuple>(description);
  view.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(fields[0]));
  view.type = dlpack_type(nb::cast<fatattn_type>(fields[1]));
  const nb::tuple shape = fields[2], strides = fields[3];
  set_rank(shape.size(), view);
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = nb::cast<int64_t>(shape[axis]);
    view.strides[axis] = nb::cast<int64_t>(strides[axis]);
  }
  place(view.name, kind, nb::cast<int>(fields[4]));
  expect_writable(view.name, use, nb::cast<bool>(fields[5]));
  return true;
}

nb::object Call::unsupported_error() const { return helper("fatattn._errors", "UnsupportedError"); }

std::optional<void*> Call::current_stream(const ArrayKind& kind) const {
  if (kind.exchange) return fk::python::Call::current_stream(kind);
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(kind.own.attr("current_stream")(device())));
}

bool Call::has_shortcuts() {
  if (!shortcuts_) {
    static const nb::handle name = PyUnicode_InternFromString("shortcuts");
    shortcuts_ =
        device() == kOnCpu ? nb::object(nb::none()) : nb::getattr(kind_of(lead_).own, name);
    if (!shortcuts_.is_none() && nb::cast<int>(shortcut(kCurrentDevice)()) != device())
      shortcuts_ = nb::none();
  }
  return !shortcuts_.is_none();
}

nb::object Call::allocate(fatattn_tensor& tensor) {
  const auto shape = nb::steal(PyTuple_New(tensor.rank)),
             strides = nb::steal(PyTuple_New(tensor.rank));
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    PyTuple_SetItem(shape.ptr(), axis, PyLong_FromLongLong(tensor.shape[axis]));
    PyTuple_SetItem(strides.ptr(), axis, PyLong_FromLongLong(stride));
    stride *= std::max<int64_t>(tensor.shape[axis], 1);
  }
  const nb::object array =
      has_shortcuts()
          ? shortcut(kEmptyStrided)(shape, strides, shortcut(kDtypes)[nb::int_(tensor.type)])
          : kind_of(lead_).own.attr("empty")(lead_, shape, tensor.type);
  tensor = adopt("the result", array, Use::kNew);
  return array;
}

nb::object Call::explanation() const {
  const nb::object fallback = plan_.fallback ? nb::object(nb::str(plan_.fallback)) : nb::none();
  // The text may hold a file's name, in any encoding.
  return nb::make_tuple(nb::str(plan_.kernel), plan_.tier, plan_.workspace_bytes, fallback,
                        nb::bytes(explanation_.data()).attr("decode")("utf-8", "replace"));
}

void Call::prepare(fatattn_call& call, nb::handle workspace, Scratch& scratch) {
  if (!workspace.is_none()) {
    const fatattn_tensor given = output("workspace", workspace);
    if (contiguous_bytes(given) < 0) refuse("workspace must be contiguous");
    call.workspace = given.data;
    call.workspace_bytes = contiguous_bytes(given);
  }
  if (device() == kOnCpu || !workspace.is_none() || plan_.workspace_bytes == 0) return;

  call.workspace_bytes = plan_.workspace_bytes;
  if (has_shortcuts()) {
    scratch.memory =
        shortcut(kAllocate)(call.workspace_bytes, reinterpret_cast<uintptr_t>(call.stream));
    scratch.release = shortcut(kRelease);
    call.workspace = reinterpret_cast<void*>(nb::cast<uintptr_t>(scratch.memory));
  } else {
    fatattn_tensor tensor{nullptr, FATATTN_U8, 1, {int64_t(call.workspace_bytes)}, {}};
    scratch.memory = allocate(tensor);
    call.workspace = tensor.data;
  }
}

}  // namespace bindings
