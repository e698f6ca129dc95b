#include "fatkernels/runtime/device.h"

namespace fk {
namespace {

struct Model {
  int sm;
  int multiprocessors;
  int kilobytes_per_block;
  int kilobytes_per_multiprocessor;
};

// Shared memory is from the CUDA programming guide's table of compute capabilities.
constexpr Model kModels[] = {
    {60, 56, 48, 64},    {61, 28, 48, 96},     {70, 80, 96, 96},     {75, 40, 64, 64},
    {80, 108, 163, 164}, {86, 82, 99, 100},    {87, 16, 163, 164},   {89, 128, 99, 100},
    {90, 132, 227, 228}, {100, 148, 227, 228}, {103, 148, 227, 228}, {110, 20, 227, 228},
    {120, 170, 99, 100}, {121, 48, 99, 100},
};

}  // namespace

Device typical_device(int sm) {
  Model found = sm < 80 ? Model{sm, 40, 48, 64} : Model{sm, 128, 99, 100};
  for (const Model& model : kModels) {
    if (model.sm == sm) found = model;
  }
  return {"a typical card",
          sm,
          found.multiprocessors,
          found.kilobytes_per_block << 10,
          found.kilobytes_per_multiprocessor << 10,
          false,
          true};
}

bool is_plausible_sm(int sm) { return sm >= 50 && sm <= 999; }

}  // namespace fk
