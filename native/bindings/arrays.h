// Python arrays as fatattn_tensor. What differs between frameworks is in fatattn/_frameworks.py.
#pragma once

#include <string>

#include "fatattn/fatattn.h"
#include "fatkernels/python/dlpack_reading.h"

namespace bindings {

using namespace fk::python;

// What is known about one Python type of array.
struct ArrayKind {
  nb::object type;
  nb::object framework;  // a Framework, or None if the type is not an array
  nb::object shortcuts;  // the framework's Shortcuts, or None
  const DLPackExchangeAPI* exchange = nullptr;
  nb::object forward_ad;  // PyTorch's module of that name, for its tensors alone
};

const ArrayKind& kind_of(nb::handle array);

struct View {
  fatattn_tensor tensor{};
  int device = kOnCpu;  // or a GPU's ordinal
  bool is_writable = true;
  nb::object owner;  // a DLPack capsule or a copy, which must outlive the call
};

enum class Use { kRead, kWritten, kNew };

// The call runs on the current stream of `lead`.
View view(const char* name, nb::handle array, Use use, const ArrayKind& lead);

std::string class_name(nb::handle object);

// A function of fatattn._frameworks or fatattn._errors.
nb::object helper(const char* module, const char* name);

}  // namespace bindings
