#include "bindings/call.h"

#include <algorithm>
#include <cstring>

namespace bindings {
namespace {

constexpr size_t kExplanationBytes = 8192;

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

void check(fatattn_status status) {
  if (status == FATATTN_OK) return;
  const char* message = fatattn_last_error();
  helper("fatattn._errors", "raise_status")(status, nb::bytes(message));
}

Call::Call(const char* lead_name, nb::handle lead, nb::handle options)
    : lead_name_(lead_name),
      lead_(lead),
      kind_(kind_of(lead)),
      lead_view_(view(lead_name, lead, Use::kRead, kind_)) {
  const bool is_on_cpu = lead_view_.device == kOnCpu;
  call_.device_type = is_on_cpu ? FATATTN_DEVICE_CPU : FATATTN_DEVICE_CUDA;
  call_.device_ordinal = is_on_cpu ? 0 : lead_view_.device;
  plan_.struct_size = offsetof(fatattn_plan, kernel);  // naming the kernel takes time
  if (options.is_none()) return;

  static const nb::handle request_name = PyUnicode_InternFromString("_request");
  const nb::object found = nb::getattr(options, request_name, nb::none());
  if (found.is_none()) {
    throw nb::type_error(("options must be fatattn.Options, not " + class_name(options)).c_str());
  }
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

fatattn_tensor Call::adopt(const char* name, nb::handle array, bool is_written) {
  View found = view(name, array, is_written ? Use::kWritten : Use::kRead, kind_);
  expect_same_device(name, found.device, lead_name_, lead_view_.device);
  if (is_written && !found.is_writable) {
    throw nb::value_error((std::string(name) + " is read-only").c_str());
  }
  if (found.owner) owners_.push_back(std::move(found.owner));
  return found.tensor;
}

fatattn_tensor Call::output(const char* name, nb::handle array) {
  written_.at(written_count_++) = array;
  return adopt(name, array, true);
}

void Call::mark_written() const {
  for (int i = 0; i < written_count_; ++i) {
    const ArrayKind& kind = kind_of(written_[i]);
    if (kind.forward_ad) kind.framework.attr("mark_written")(written_[i]);
  }
}

bool Call::has_shortcuts() {
  if (!has_shortcuts_) {
    has_shortcuts_ = lead_view_.device != kOnCpu && !kind_.shortcuts.is_none() &&
                     nb::cast<int>(shortcut(kCurrentDevice)()) == lead_view_.device;
  }
  return *has_shortcuts_;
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
          : kind_.framework.attr("empty")(lead_, shape, tensor.type);
  tensor = view("the result", array, Use::kNew, kind_).tensor;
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
    const fatattn_tensor given = adopt("workspace", workspace, true);
    if (contiguous_bytes(given) < 0) throw nb::value_error("workspace must be contiguous");
    call.workspace = given.data;
    call.workspace_bytes = contiguous_bytes(given);
  }
  const int device = lead_view_.device;
  if (device == kOnCpu) return;

  if (!kind_.exchange) {
    const nb::object stream = kind_.framework.attr("current_stream")(device);
    call.stream = reinterpret_cast<void*>(nb::cast<uintptr_t>(stream));
  } else if (kind_.exchange->current_work_stream(kDLCUDA, device, &call.stream) != 0) {
    throw nb::python_error();
  }
  if (!workspace.is_none() || plan_.workspace_bytes == 0) return;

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
