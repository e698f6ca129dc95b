// One call from Python: gathers its arrays on one device, allocates from their framework, and turns
// statuses into exceptions.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "bindings/arrays.h"

namespace bindings {

// Raises the exception for a failed status.
void check(fatattn_status status);

class Call {
 public:
  // `lead` decides the device, the framework and the stream. `options` is None or an Options.
  Call(const char* lead_name, nb::handle lead, nb::handle options);

  const fatattn_tensor& lead() const { return lead_view_.tensor; }

  // None gives a tensor that is "not given".
  fatattn_tensor optional(const char* name, nb::handle array) {
    return array.is_none() ? fatattn_tensor{} : input(name, array);
  }
  fatattn_tensor input(const char* name, nb::handle array) { return adopt(name, array, false); }
  fatattn_tensor output(const char* name, nb::handle array);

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
  nb::handle shortcut(Shortcut which) const {
    return PyTuple_GetItem(kind_.shortcuts.ptr(), which);
  }
  bool has_shortcuts();

  bool is_explaining() const { return !explanation_.empty(); }
  fatattn_tensor adopt(const char* name, nb::handle array, bool is_written);
  void mark_written() const;
  void prepare(fatattn_call& call, nb::handle workspace, Scratch& scratch);

  const char* lead_name_;
  nb::handle lead_;
  const ArrayKind& kind_;
  View lead_view_;
  std::optional<bool> has_shortcuts_;
  std::vector<nb::object> owners_;
  std::array<nb::handle, 2> written_;
  int written_count_ = 0;
  fatattn_options options_{};
  fatattn_call call_{};
  fatattn_plan plan_{};
  std::vector<char> explanation_;
};

}  // namespace bindings
