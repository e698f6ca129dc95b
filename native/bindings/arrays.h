// Python arrays as fatattn_tensor. What differs between frameworks is in fatattn/_frameworks.py.
#pragma once

#include <string>

#include "bindings/dlpack.h"
#include "fatattn/fatattn.h"

namespace bindings {

namespace nb = nanobind;

constexpr int kOnCpu = -1;

// What is known about one Python type of array.
struct ArrayKind {
  nb::object type;
  nb::object framework;  // a Framework, or None if the type is not an array
  nb::object shortcuts;  // the framework's Shortcuts, or None
  const dlpack::ExchangeApi* exchange = nullptr;
  bool tracks_gradients = false;
};

const ArrayKind& kind_of(nb::handle array);

struct View {
  fatattn_tensor tensor{};
  int device = kOnCpu;  // or a GPU's ordinal
  bool is_writable = true;
  nb::object owner;  // a DLPack capsule, which must outlive the call
};

View view(const char* name, nb::handle array, bool is_new = false);

std::string class_name(nb::handle object);

// A function of fatattn._frameworks or fatattn._errors.
nb::object helper(const char* module, const char* name);

}  // namespace bindings
