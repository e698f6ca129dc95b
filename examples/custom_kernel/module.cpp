#include "fatkernels/python/bind.h"
#include "operation.h"

static Problem read_problem(const fk::Tensor& x, const fk::Output& out) {
  const __half* values = x.contiguous<__half>("float16", {fk::kAnySize, fk::kAnySize});
  const int64_t rows = x.shape[0];
  return {values, out.contiguous<float>("float32", {rows, rows}), rows, x.shape[1]};
}

NB_MODULE(_gram, module) { fk::python::bind(module, kKernels, read_problem, "x", "out"); }
