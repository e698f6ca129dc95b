// Where attention turns from decode to prefill, by architecture.
#pragma once

#include "common/namespace.h"
#include "fatkernels/runtime/target.h"

namespace fatattn {

// In query tokens x group, up to which decode is quicker.
struct Crossover {
  int rows;
  int converted_rows;  // for inputs that prefill must convert
  // One warp does all of a short request in prefill_mma, which keeps up only on strong tensor
  // cores.
  bool mixes_on_mma = false;
  int prompt_rows = 1024;  // beside so many, a further launch costs little
  // Prefill takes at least this long if it cuts the keys, which it does past so many.
  float cutting_us = 17;
  int whole_keys = 512;
};

constexpr TuningRow<Crossover> kCrossovers[] = {
    {.sm = 61, .values = {.rows = 64, .converted_rows = 128}},
    {.sm = 80, .values = {.rows = 64, .converted_rows = 128, .mixes_on_mma = true}},
    {.sm = 86, .values = {.rows = 64, .converted_rows = 128}},
    {.sm = 90, .values = {.rows = 32, .converted_rows = 64, .mixes_on_mma = true}},
    {.sm = 100, .values = {.rows = 64, .converted_rows = 128, .mixes_on_mma = true}},
    {.sm = 110, .values = {.rows = 64, .converted_rows = 128}},
};

}  // namespace fatattn
