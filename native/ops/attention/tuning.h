// Where attention turns from decode to prefill, by architecture.
#pragma once

#include "common/namespace.h"
#include "fatkernels/runtime/target.h"

namespace fatattn {

// In query tokens x group, up to which decode is quicker.
struct Crossover {
  int rows;
  int converted_rows;  // for inputs that prefill must convert
};

constexpr TuningRow<Crossover> kCrossovers[] = {
    {.sm = 61, .values = {.rows = 64, .converted_rows = 128}},
    {.sm = 90, .values = {.rows = 32, .converted_rows = 64}},
    {.sm = 100, .values = {.rows = 64, .converted_rows = 128}},
};

}  // namespace fatattn
