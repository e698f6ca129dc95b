#include "dispatch/tuning.h"

namespace fatattn {
namespace {

constexpr const char* kFromHopper = "inherited from sm_90";

// Before sm_80 copies are not asynchronous, so a second stage buys nothing and warps do the hiding.
constexpr Tuning kRows[] = {
    {61, kFromHopper, 8, 8, 0, {2, 8, 1, 32}, {2, 8, 1, 16}},
    {70, kFromHopper, 8, 8, 0, {2, 8, 1, 32}, {2, 8, 1, 16}},
    {75, kFromHopper, 8, 8, 0, {1, 8, 1, 32}, {1, 16, 1, 16}},
    {80, kFromHopper, 8, 8, 0, {2, 4, 3, 32}, {2, 8, 3, 16}},
    {86, kFromHopper, 8, 8, 0, {1, 4, 3, 32}, {1, 8, 3, 16}},
    {87, kFromHopper, 8, 8, 0, {2, 4, 3, 32}, {2, 8, 3, 16}},
    {89, kFromHopper, 8, 8, 0, {1, 4, 3, 32}, {1, 8, 3, 16}},
    {90, "measured on H100 80GB HBM3", 8, 8, 64, {2, 4, 3, 32}, {2, 8, 3, 16}},
    {100, kFromHopper, 8, 8, 64, {2, 4, 3, 32}, {2, 8, 3, 16}},
    {103, kFromHopper, 8, 8, 64, {2, 4, 3, 32}, {2, 8, 3, 16}},
    {110, kFromHopper, 8, 8, 64, {2, 4, 3, 32}, {2, 8, 3, 16}},
    {120, kFromHopper, 8, 8, 64, {1, 4, 3, 32}, {1, 8, 3, 16}},
    {121, kFromHopper, 8, 8, 64, {1, 4, 3, 32}, {1, 8, 3, 16}},
};

}  // namespace

const Tuning& tuning_for(int sm) {
  const Tuning* found = kRows;
  for (const Tuning& row : kRows) {
    if (row.sm <= sm) found = &row;
  }
  return *found;
}

}  // namespace fatattn
