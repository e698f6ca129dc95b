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
};

constexpr TuningRow<Crossover> kCrossovers[] = {
    {.sm = 61, .values = {.rows = 64, .converted_rows = 128}},
    {.sm = 80, .values = {.rows = 64, .converted_rows = 128, .mixes_on_mma = true}},
    {.sm = 86, .values = {.rows = 64, .converted_rows = 128}},
    {.sm = 90, .values = {.rows = 32, .converted_rows = 64, .mixes_on_mma = true}},
    {.sm = 100, .values = {.rows = 64, .converted_rows = 128, .mixes_on_mma = true}},
    {.sm = 110, .values = {.rows = 64, .converted_rows = 128}},
};

// A fit to timings on an H200, of calls with 2 to 16 tokens a request.
struct PrefillCosts {
  float flops_per_us = 480e6f;
  float slowdown = 2.4f;  // of the products, for a cache that it converts, or without wgmma
  float item_us = 1.65f;
  float margin = 1.2f;  // it reads memory less well with 32 rows or fewer
  // To start and finish. Past so many keys it cuts them, and must then combine the parts.
  float start_us = 10, whole_keys = 512, cutting_us = 15.5f, channel_us = 0.02f;
};
constexpr PrefillCosts kHopperPrefill;

}  // namespace fatattn
