// One call from Python: reads its arrays as fatattn_tensor, allocates from their framework, and
// turns statuses into exceptions. What differs between frameworks is in fatattn/_frameworks.py.
#pragma once

#include "fatattn/fatattn.h"
#include "fatkernels/python/call.h"

namespace bindings {

using namespace fk::python;

// A function of fatattn._frameworks or fatattn._errors.
nb::object helper(const char* module, const char* name);

bool is_array(nb::handle value);

// Raises the exception for a failed status.
void check(fatattn_status status);

class Call final : fk::python::Call {
 public:
  // `lead` decides the device, the framework and the stream. `options` is None or an Options.
  Call(const char* lead_name, nb::handle lead, nb::handle options);

  const fatattn_tensor& lead() const { return lead_tensor_; }

  // None gives a tensor that is "not given".
  fatattn_tensor optional(const char* name, nb::handle array) {
    return array.is_none() ? fatattn_tensor{} : input(name, array);
  }
  fatattn_tensor input(const char* name, nb::handle array) {
    return adopt(name, array, Use::kRead);
  }
  fatattn_tensor output(const char* name, nb::handle array) {
    return adopt(name, array, Use::kWritten);
  }

  // Allocates a contiguous result with the rank, shape and type of `tensor`, and completes that.
  nb::object allocate(fatattn_tensor& tensor);

  // Asks the library for its plan. Under explain() that ends the call, and this returns false.
  template <class Args>
  bool plan(const char* operation, fatattn_status (*query)(const Args*, fatattn_plan*),
            Args& args) {
    args.struct_size = sizeof(Args);
    args.call = call_;
    check(query(&args, &plan_));
    if (plan_.fallback && !is_explaining()) {
      helper("fatattn._errors", "warn_once")(operation, plan_.fallback);
    }
    return !is_explaining();
  }

  nb::object explanation() const;

  template <class Args>
  void run(fatattn_status (*operation)(const Args*), Args& args,
           nb::handle workspace = nb::none()) {
    Scratch scratch;
    prepare(args.call, workspace, scratch);
    fatattn_status status;
    {
      const nb::gil_scoped_release unlocked;
      status = operation(&args);
    }
    check(status);
    mark_written();
    if (args.call.workspace_bytes < plan_.workspace_bytes)
      helper("fatattn._errors", "warn_of_small_workspace")();
  }

 private:
  // The framework's allocator reuses freed memory only in stream order, so this may go as soon as
  // the work is queued.
  struct Scratch {
    nb::object memory;  // an array, or an address that `release` frees
    nb::handle release;

    ~Scratch() {
      if (release) Py_XDECREF(PyObject_CallFunctionObjArgs(release.ptr(), memory.ptr(), nullptr));
    }
  };

  // The fields of Shortcuts in fatattn/_frameworks.py.
  enum Shortcut { kCurrentDevice, kEmptyStrided, kDtypes, kAllocate, kRelease };
  nb::handle shortcut(Shortcut which) const { return PyTuple_GetItem(shortcuts_.ptr(), which); }
  bool has_shortcuts();

  bool describe(nb::handle array, const ArrayKind& kind, Use use, fk::ArrayView& view) override;
  nb::object unsupported_error() const override;
  std::optional<void*> current_stream(const ArrayKind& kind) const override;

  bool is_explaining() const { return !explanation_.empty(); }
  fatattn_tensor adopt(const char* name, nb::handle array, Use use);
  void prepare(fatattn_call& call, nb::handle workspace, Scratch& scratch);

  nb::handle lead_;
  fatattn_tensor lead_tensor_;
  nb::object shortcuts_;  // null until they are looked for, and None if they do not serve
  fatattn_options options_{};
  fatattn_call call_{};
  fatattn_plan plan_{};
  std::vector<char> explanation_;
};

}  // namespace bindings
