// Gives Python an operation. A project's binding needs only this header.
#pragma once

#include <nanobind/stl/optional.h>

#include <array>
#include <set>
#include <tuple>

#include "fatkernels/python/call.h"
#include "fatkernels/python/tensor.h"
#include "fatkernels/runtime/operation.h"

namespace fk::python {

// How a parameter of `read` comes from Python. nanobind converts all but arrays.
template <class T>
struct Parameter {
  using Given = T;
  static T take(Call&, const char*, const T& given) { return given; }
};

template <std::derived_from<Tensor> T>
struct Parameter<T> {
  using Given = nb::handle;
  static T take(Call& call, const char* name, nb::handle array) {
    const Use use = std::is_same_v<T, Output> ? Use::kWritten : Use::kRead;
    return {Tensor{call.read(name, array, kind_of(array), use)}};
  }
};

template <std::derived_from<Tensor> T>
struct Parameter<std::optional<T>> {
  using Given = nb::handle;
  static std::optional<T> take(Call& call, const char* name, nb::handle array) {
    if (array.is_none()) return std::nullopt;
    return Parameter<T>::take(call, name, array);
  }
};

// In the order of kPolicyOptions. None leaves one to its environment variable.
inline Policy policy_of(const std::array<nb::handle, std::size(kPolicyOptions)>& given) {
  Policy policy;
  for (size_t i = 0; i < given.size(); ++i) {
    const PolicyOption& option = kPolicyOptions[i];
    if (given[i].is_none()) {
      read_environment(option, policy);
    } else {
      option.set(policy, Setting(option.name, nb::str(given[i]).c_str(), ""));
    }
  }
  return policy;
}

inline nb::handle fallback_warning() {
  static const nb::handle type = PyErr_NewExceptionWithDoc(
      FK_LIBRARY ".FallbackWarning", "The GPU has tensor cores that this call cannot use.",
      PyExc_UserWarning, nullptr);
  return type;
}

// A warning that has been made an error is not counted, so it repeats.
inline void warn_in_python(const char* operation, const char* cause) {
  const nb::gil_scoped_acquire locked;
  static std::set<std::pair<const char*, const char*>> reported;
  if (reported.contains({operation, cause})) return;
  if (PyErr_WarnEx(fallback_warning().ptr(), fallback_message(operation, cause).c_str(), 2))
    throw nb::python_error();
  reported.emplace(operation, cause);
}

// nanobind's own translators would be shared with every other project in the process.
[[noreturn]] inline void raise_error(const Error& error) {
  PyObject* const type = error.status == Status::kValue  ? PyExc_ValueError
                         : error.status == Status::kType ? PyExc_TypeError
                                                         : PyExc_RuntimeError;
  PyErr_Format(type, "%s", error.message.c_str());
  throw nb::python_error();
}

template <class K>
void run_call(const KernelList<K>& list, const typename K::Problem& problem, const Call& call,
              const Policy& policy) {
  if (call.device() == kOnCpu)
    bad_value(call.lead_name(), " is on the CPU; ", list.operation, " needs a GPU");
  {
    const nb::gil_scoped_release unlocked;
    fk::run(list, problem, call.device(), call.stream(), policy, warn_in_python);
    if (call.must_wait()) gpu::Stream(call.device(), call.stream(), false).synchronize();
  }
  call.mark_written();
}

template <class K>
nb::str explain_call(const KernelList<K>& list, const typename K::Problem& problem,
                     const Call& call, const Policy& policy) {
  if (call.device() == kOnCpu && !policy.as_arch)
    bad_value(call.lead_name(), " is on the CPU, so name the GPU to explain for, as in as_arch=90");
  const Device card =
      call.device() == kOnCpu ? typical_device(policy.as_arch) : gpu::device(call.device());
  return nb::str(fk::explain(list, problem, card, policy).c_str());
}

// Defines `run` and `explain` in a module, and `new_empty` and `FallbackWarning` beside them.
// `read` makes the problem from the arguments, whose names follow it. The list must outlive the
// module.
template <class K, class... Parameters, class... Names>
void bind(nb::module_ module, const KernelList<K>& list, typename K::Problem (*read)(Parameters...),
          Names... names) {
  static_assert(sizeof...(Names) == sizeof...(Parameters), "give a name for each parameter");
  const auto option = [](int i) { return nb::arg(kPolicyOptions[i].name) = nb::none(); };
  const auto define = [&](const char* function, auto finish) {
    module.def(
        function,
        [&list, read, finish, names...](
            typename Parameter<std::decay_t<Parameters>>::Given... given, nb::handle tier,
            nb::handle as_arch, nb::handle strict, nb::handle allow_unverified) {
          try {
            Call call;
            // Braces keep the order, so that the first array leads.
            const std::tuple<std::decay_t<Parameters>...> arguments{
                Parameter<std::decay_t<Parameters>>::take(call, names, given)...};
            return finish(list, std::apply(read, arguments), call,
                          policy_of({tier, as_arch, strict, allow_unverified}));
          } catch (const Error& error) {
            raise_error(error);
          }
        },
        nb::arg(names).none()..., nb::kw_only(), option(0), option(1), option(2), option(3));
  };
  define("run", run_call<K>);
  define("explain", explain_call<K>);
  module.def("new_empty", new_empty, nb::arg("like").none(), nb::arg("shape"), nb::arg("dtype"));
  module.attr("FallbackWarning") = fallback_warning();
}

}  // namespace fk::python
