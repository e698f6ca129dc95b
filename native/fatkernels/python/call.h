// Gathers the arrays of one call from Python. The first decides the device and the stream.
#pragma once

#include <optional>
#include <vector>

#include "fatkernels/python/array_kind.h"
#include "fatkernels/python/array_view.h"

namespace fk::python {

enum class Use { kRead, kWritten, kNew };

class Call {
 public:
  explicit Call(int most_axes = ArrayView::kMostAxes) : most_axes_(most_axes) {}
  virtual ~Call() = default;

  ArrayView read(const char* name, nb::handle array, const ArrayKind& kind, Use use) {
    if (kind.torch && use == Use::kWritten) written_.push_back(array);
    DLTensor source;
    bool is_exchanged = exchange(array, kind, source);
    // Indices and bytes have no derivative, and no operation negates them lazily.
    const bool is_plain =
        is_exchanged && (source.dtype.code == kDLInt || source.dtype.code == kDLUInt);
    if (kind.torch && use != Use::kNew && !is_plain && may_be_lazy(kind, array)) {
      array = owners_.emplace_back(resolve(name, kind, array, use));
      is_exchanged = exchange(array, kind, source);
    }
    ArrayView view;
    view.name = name;
    if (is_exchanged) {
      place(name, kind, device_of(name, source.device));
      read_tensor(source, view);
    } else if (!describe(array, kind, use, view)) {
      export_array(array, kind, use, view);
    }
    if (kind.torch && view.type.code == kDLComplex && array.attr("is_conj")().is(Py_True))
      refuse(name, " is a conjugated view; call resolve_conj() on it");
    return view;
  }

  const char* lead_name() const { return lead_name_ ? lead_name_ : "the input"; }
  int device() const { return device_; }
  void* stream() const { return stream_.value_or(nullptr); }

  // A framework without a current stream, such as JAX, cannot know of queued work.
  bool must_wait() const { return !stream_; }

  // So that PyTorch's autograd notices.
  void mark_written() const {
    for (const nb::handle tensor : written_) {
      static const nb::handle increment =
          nb::object(kind_of(tensor).torch.attr("autograd").attr("graph").attr("increment_version"))
              .release();
      increment(tensor);
    }
  }

 protected:
  // For arrays that a library can read without DLPack. It must call place, set_rank and
  // expect_writable.
  virtual bool describe(nb::handle, const ArrayKind&, Use, ArrayView&) { return false; }

  // The exception for a tensor that needs a derivative.
  virtual nb::object unsupported_error() const { return nb::borrow(PyExc_ValueError); }

  virtual std::optional<void*> current_stream(const ArrayKind& kind) const {
    if (kind.exchange) {
      void* stream = nullptr;
      if (kind.exchange->current_work_stream(kDLCUDA, device_, &stream)) throw nb::python_error();
      return stream;
    }
    nb::object handle;
    if (kind.torch)
      handle = kind.torch.attr("cuda").attr("current_stream")(device_).attr("cuda_stream");
    if (kind.cupy) handle = kind.cupy.attr("cuda").attr("get_current_stream")(device_).attr("ptr");
    if (!handle) return std::nullopt;
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(handle));
  }

  void place(const char* name, const ArrayKind& kind, int device) {
    if (lead_name_) return expect_same_device(name, device, lead_name_, device_);
    lead_name_ = name;
    lead_exchange_ = kind.exchange;
    device_ = device;
    if (device != kOnCpu) stream_ = current_stream(kind);
  }

  void set_rank(size_t rank, ArrayView& view) const {
    if (rank > size_t(most_axes_))
      refuse(view.name, " has ", rank, " axes; it may have up to ", most_axes_);
    view.rank = int(rank);
  }

  static void expect_writable(const char* name, Use use, bool is_writable) {
    if (use != Use::kRead && !is_writable) refuse(name, " is read-only");
  }

 private:
  // That table does not synchronise, so it serves only the framework whose stream is used.
  bool exchange(nb::handle array, const ArrayKind& kind, DLTensor& source) const {
    if (!kind.exchange || (lead_name_ && kind.exchange != lead_exchange_)) return false;
    if (kind.exchange->dltensor_from_py_object_no_sync(array.ptr(), &source) == 0) return true;
    PyErr_Clear();  // the slower ways give the clearer error
    return false;
  }

  // Whether a PyTorch tensor may be more than its memory says: it has a gradient or a tangent, or
  // is lazily negated.
  bool may_be_lazy(const ArrayKind& kind, nb::handle tensor) {
    static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad"),
                            level = PyUnicode_InternFromString("_current_level");
    if (!has_dual_level_)
      has_dual_level_ = nb::cast<int>(nb::getattr(kind.forward_ad, level, nb::int_(0))) >= 0;
    return *has_dual_level_ || nb::getattr(tensor, requires_grad).is(Py_True) ||
           kind.is_neg(tensor).is(Py_True);
  }

  // A tensor whose memory holds all that this one stands for.
  [[gnu::cold]] nb::object resolve(const char* name, const ArrayKind& kind, nb::handle tensor,
                                   Use use) const {
    const char* derivative = nullptr;
    if (!kind.forward_ad.attr("unpack_dual")(tensor).attr("tangent").is_none())
      derivative = "%s has a tangent, but " FK_LIBRARY " computes no derivatives";
    if (tensor.attr("requires_grad").is(Py_True) &&
        kind.torch.attr("is_grad_enabled")().is(Py_True)) {
      derivative = "%s requires a gradient, but " FK_LIBRARY
                   " is forward only; call it under torch.no_grad() or torch.inference_mode()";
    }
    if (derivative) {
      PyErr_Format(unsupported_error().ptr(), derivative, name);
      throw nb::python_error();
    }
    if (use == Use::kWritten && tensor.attr("is_neg")().is(Py_True))
      refuse(name, " is a negated view, which cannot be written to");
    return tensor.attr("resolve_neg")();
  }

  void read_tensor(const DLTensor& source, ArrayView& view) const {
    set_rank(source.ndim, view);
    view.data = data_of(source);
    view.type = source.dtype;
    read_axes(source, view.shape, view.strides);
  }

  void export_array(nb::handle array, const ArrayKind& kind, Use use, ArrayView& view) {
    const char* name = view.name;
    const bool is_written = use != Use::kRead;
    expect_array(name, array, kind);
    if (kind.torch) array = owners_.emplace_back(array.attr("detach")());
    place(name, kind, exporter_device(name, array));
    const Exported exported = open_capsule(
        name, owners_.emplace_back(export_capsule(name, array, device_, stream(), is_written)),
        is_written);
    expect_writable(name, use, exported.is_writable);
    read_tensor(exported.tensor, view);
  }

  const int most_axes_;
  const char* lead_name_ = nullptr;
  const DLPackExchangeAPI* lead_exchange_ = nullptr;
  int device_ = kOnCpu;
  std::optional<void*> stream_;
  std::optional<bool> has_dual_level_;  // of PyTorch's forward mode
  std::vector<nb::object> owners_;      // capsules and copies, which must outlive the call
  std::vector<nb::handle> written_;
};

}  // namespace fk::python
