// What is known about one Python type of array. It is looked up once, since calls must be quick.
#pragma once

#include <list>

#include "fatkernels/python/dlpack_reading.h"

namespace fk::python {

struct ArrayKind {
  nb::object type;
  nb::object torch, cupy;  // the module that the type belongs to, if any
  nb::object forward_ad;   // PyTorch's module of that name
  nb::object is_neg;       // its method, unbound
  const DLPackExchangeAPI* exchange = nullptr;
  bool has_dlpack = false;
  nb::object own;  // whatever else a library keeps about the type
};

// The module, if it is loaded and the array is of its type. Nothing is imported.
inline nb::object module_of(nb::handle array, const char* module, const char* type) {
  const nb::object found = nb::borrow(PyDict_GetItemString(PyImport_GetModuleDict(), module));
  const nb::object base = found ? nb::getattr(found, type, nb::none()) : nb::none();
  return !base.is_none() && nb::isinstance(array, base) ? found : nb::object();
}

inline ArrayKind& kind_of(nb::handle array) {
  // Guarded by the GIL. Never destroyed, as that would happen after the interpreter has gone.
  static auto& kinds = *new std::list<ArrayKind>;
  for (ArrayKind& kind : kinds) {
    if (kind.type.is(array.type())) return kind;
  }
  ArrayKind kind;
  kind.type = nb::borrow(array.type());
  kind.torch = module_of(array, "torch", "Tensor");
  kind.cupy = module_of(array, "cupy", "ndarray");
  if (kind.torch) {
    kind.forward_ad = kind.torch.attr("autograd").attr("forward_ad");
    kind.is_neg = kind.type.attr("is_neg");
  }
  kind.exchange = find_exchange(kind.type);
  kind.has_dlpack = nb::hasattr(kind.type, "__dlpack__");
  return kinds.emplace_back(std::move(kind));
}

inline void expect_array(const char* name, nb::handle array, const ArrayKind& kind) {
  if (kind.has_dlpack) return;
  throw nb::type_error(concat(name,
                              " must be a PyTorch, CuPy or JAX array, or another with DLPack, not ",
                              nb::inst_name(array).c_str())
                           .c_str());
}

// Of the framework of `like`, and on its device.
inline nb::object new_empty(nb::handle like, nb::handle shape, const char* type) {
  using namespace nb::literals;
  const ArrayKind& kind = kind_of(like);
  expect_array("the input", like, kind);
  if (kind.torch) return like.attr("new_empty")(shape, "dtype"_a = kind.torch.attr(type));
  if (kind.cupy)
    return kind.cupy.attr("empty_like")(like, "dtype"_a = type, "order"_a = "C", "shape"_a = shape);
  const nb::object library = like.attr("__array_namespace__")();
  return library.attr("empty")(shape, "dtype"_a = library.attr(type),
                               "device"_a = like.attr("device"));
}

}  // namespace fk::python
