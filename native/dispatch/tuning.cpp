#include "dispatch/tuning.h"

namespace fatattn {
namespace {

constexpr const char* kFromHopper = "inherited from sm_90";

constexpr StreamTuning kPlain{{1, 6}, {1, 8}, {2, 4}, 12, 256, 64, 64, 128, 64};
constexpr StreamTuning kPacked{{1, 16}, {1, 12}, {2, 6}, 16, 320, 0, 32, 32, 32};
// With under 100 KB of shared memory, a second block would only halve the first.
constexpr StreamTuning kSmallPlain{{1, 8}, {1, 8}, {1, 8}, 12, 0, 64, 64, 128, 64};
constexpr StreamTuning kSmallPacked{{1, 16}, {1, 16}, {1, 16}, 16, 0, 0, 32, 32, 32};

constexpr PrefillTuning kWgmmaPrefill{32, 64, {4, 4, 4, 4, 4, 4, 8, 8}, 16, 192, 384, 256};
constexpr PrefillTuning kPrefill{64, 128, {4, 4, 4, 4, 4, 4, 8, 8}, 16, 192, 384, 256};
constexpr PrefillTuning kSmallPrefill{64, 128, {4, 4, 8, 4, 4, 4, 4, 4}, 4, 192, 384, 256};

constexpr MlaTuning kMla{96, 16, 96, 96};

constexpr KdaTuning kKda{
    {{0, 4, 1030}, {0, 2, 880}, {1, 2, 680}, {2, 4, 620}, {2, 2, 570}}, 5000, 1500, 8};

constexpr Tuning kRows[] = {
    {61, kFromHopper, kPlain, kPacked, kPrefill, kMla, kKda},
    {70, kFromHopper, kPlain, kPacked, kPrefill, kMla, kKda},
    {75, kFromHopper, kSmallPlain, kSmallPacked, kSmallPrefill, kMla, kKda},
    {80, kFromHopper, kPlain, kPacked, kPrefill, kMla, kKda},
    {86, kFromHopper, kSmallPlain, kSmallPacked, kSmallPrefill, kMla, kKda},
    {87, kFromHopper, kPlain, kPacked, kPrefill, kMla, kKda},
    {89, kFromHopper, kSmallPlain, kSmallPacked, kSmallPrefill, kMla, kKda},
    {90, "measured on H100 80GB HBM3 and H200", kPlain, kPacked, kWgmmaPrefill, kMla, kKda},
    {100, kFromHopper, kPlain, kPacked, kPrefill, kMla, kKda},
    {103, kFromHopper, kPlain, kPacked, kPrefill, kMla, kKda},
    {110, kFromHopper, kPlain, kPacked, kPrefill, kMla, kKda},
    {120, kFromHopper, kSmallPlain, kSmallPacked, kSmallPrefill, kMla, kKda},
    {121, kFromHopper, kSmallPlain, kSmallPacked, kSmallPrefill, kMla, kKda},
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
