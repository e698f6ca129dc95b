// Gathers the arrays of one call from Python. The first decides the device and the stream.
#pragma once

#include <optional>
#include <vector>

#include "fatkernels/python/dlpack_reading.h"
#include "fatkernels/python/tensor.h"

namespace fk::python {

// The module, if it is loaded and the array is of its type. Nothing is imported.
inline nb::object framework_of(nb::handle array, const char* module, const char* type) {
  const nb::object found = nb::borrow(PyDict_GetItemString(PyImport_GetModuleDict(), module));
  const nb::object base = found ? nb::getattr(found, type, nb::none()) : nb::none();
  return !base.is_none() && nb::isinstance(array, base) ? found : nb::object();
}

inline void expect_array(const char* name, nb::handle array) {
  if (nb::hasattr(array.type(), "__dlpack__")) return;
  throw nb::type_error(concat(name,
                              " must be a PyTorch, CuPy or JAX array, or another with DLPack, not ",
                              nb::inst_name(array).c_str())
                           .c_str());
}

// Of the framework of `like`, and on its device.
inline nb::object new_empty(nb::handle like, nb::handle shape, const char* type) {
  using namespace nb::literals;
  expect_array("the input", like);
  if (const nb::object torch = framework_of(like, "torch", "Tensor"))
    return like.attr("new_empty")(shape, "dtype"_a = torch.attr(type));
  if (const nb::object cupy = framework_of(like, "cupy", "ndarray"))
    return cupy.attr("empty_like")(like, "dtype"_a = type, "order"_a = "C", "shape"_a = shape);
  const nb::object library = like.attr("__array_namespace__")();
  return library.attr("empty")(shape, "dtype"_a = library.attr(type),
                               "device"_a = like.attr("device"));
}

class Call {
 public:
  Tensor read(const char* name, nb::handle array, bool is_written) {
    expect_array(name, array);
    if (const nb::object torch = framework_of(array, "torch", "Tensor"))
      array = plain_tensor(name, torch, array, is_written);
    const DLPackExchangeAPI* exchange = find_exchange(array.type());
    if (!lead_name_) exchange_ = exchange;
    DLTensor source;
    // That table does not synchronise, so it serves only the framework whose stream is used.
    if (exchange && exchange == exchange_) {
      if (exchange->dltensor_from_py_object_no_sync(array.ptr(), &source)) throw nb::python_error();
      place(name, array, device_of(name, source.device));
    } else {
      source = export_array(name, array, is_written);
    }
    if (source.ndim > Tensor::kMostAxes)
      bad_value(name, " has ", source.ndim, " axes; it may have up to ", Tensor::kMostAxes);
    Tensor tensor{name, data_of(source), source.dtype, source.ndim, {}, {}};
    read_axes(source, tensor.shape, tensor.strides);
    return tensor;
  }

  const char* lead_name() const { return lead_name_ ? lead_name_ : "the input"; }
  int device() const { return device_; }
  void* stream() const { return stream_.value_or(nullptr); }

  // A framework without a current stream, such as JAX, cannot know of queued work.
  bool must_wait() const { return !stream_; }

  // So that PyTorch's autograd notices.
  void mark_written() const {
    for (const auto& [torch, tensor] : written_)
      torch.attr("autograd").attr("graph").attr("increment_version")(tensor);
  }

 private:
  // A PyTorch tensor may stand for more than its memory holds.
  nb::handle plain_tensor(const char* name, const nb::object& torch, nb::handle tensor,
                          bool is_written) {
    if (tensor.attr("is_neg")().is(Py_True) || tensor.attr("is_conj")().is(Py_True))
      bad_value(name,
                " is a negated or conjugated view; call resolve_neg() or resolve_conj() on it");
    const nb::object dual = torch.attr("autograd").attr("forward_ad").attr("unpack_dual")(tensor);
    const bool requires_grad = tensor.attr("requires_grad").is(Py_True);
    if (!dual.attr("tangent").is_none() ||
        (requires_grad && torch.attr("is_grad_enabled")().is(Py_True))) {
      bad_value(name, " needs a derivative, which " FK_LIBRARY
                      " does not compute; call it under "
                      "torch.no_grad(), or from a torch.autograd.Function");
    }
    if (is_written) written_.emplace_back(torch, tensor);
    return requires_grad ? owners_.emplace_back(tensor.attr("detach")()) : tensor;
  }

  DLTensor export_array(const char* name, nb::handle array, bool is_written) {
    place(name, array, exporter_device(name, array));
    const Exported exported = open_capsule(
        name, owners_.emplace_back(export_capsule(name, array, device_, stream(), is_written)),
        is_written);
    if (is_written && !exported.is_writable) bad_value(name, " is read-only");
    return exported.tensor;
  }

  void place(const char* name, nb::handle array, int device) {
    if (lead_name_) return expect_same_device(name, device, lead_name_, device_);
    lead_name_ = name;
    device_ = device;
    if (device != kOnCpu) stream_ = current_stream(array);
  }

  std::optional<void*> current_stream(nb::handle array) const {
    void* stream = nullptr;
    if (exchange_) {
      if (exchange_->current_work_stream(kDLCUDA, device_, &stream)) throw nb::python_error();
      return stream;
    }
    nb::object handle;
    if (const nb::object torch = framework_of(array, "torch", "Tensor"))
      handle = torch.attr("cuda").attr("current_stream")(device_).attr("cuda_stream");
    if (const nb::object cupy = framework_of(array, "cupy", "ndarray"))
      handle = cupy.attr("cuda").attr("get_current_stream")(device_).attr("ptr");
    if (!handle) return std::nullopt;
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(handle));
  }

  const char* lead_name_ = nullptr;
  int device_ = kOnCpu;
  std::optional<void*> stream_;
  const DLPackExchangeAPI* exchange_ = nullptr;
  std::vector<nb::object> owners_;
  std::vector<std::pair<nb::object, nb::handle>> written_;
};

}  // namespace fk::python
