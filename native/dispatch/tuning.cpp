#include "dispatch/tuning.h"

namespace fatattn {
namespace {

constexpr const char* kFromHopper = "inherited from sm_90";

constexpr StreamTuning kPlain{{1, 6}, {1, 8}, {2, 4}, 12, 256, 64, 64, 64, 128, 64, 0};
constexpr StreamTuning kPacked{{1, 16}, {1, 12}, {2, 6}, 16, 320, 0, 0, 32, 32, 32, 0};
constexpr StreamTuning kHeavy{{1, 16}, {1, 8}, {2, 4}, 16, 320, 0, 0, 32, 32, 32, 0};
// Faster memory wants more bytes in flight.
constexpr StreamTuning kFastPlain{{1, 6}, {1, 8}, {2, 6}, 12, 192, 128, 48, 64, 128, 64, 12800};
constexpr StreamTuning kFastLight{{1, 12}, {1, 16}, {2, 6}, 12, 192, 128, 48, 64, 128, 64, 12800};
constexpr StreamTuning kFastPacked{{1, 16}, {1, 12}, {2, 8}, 16, 320, 0, 0, 32, 32, 32, 0};
// With under 100 KB of shared memory, a second block would only halve the first.
constexpr StreamTuning kSmallPlain{{1, 8}, {1, 8}, {1, 8}, 12, 0, 64, 64, 64, 128, 64, 0};
constexpr StreamTuning kSmallPacked{{1, 16}, {1, 16}, {1, 16}, 16, 0, 0, 0, 32, 32, 32, 0};

constexpr DecodeTuning kDecode{kPlain, kPlain, kPacked, kHeavy};
constexpr DecodeTuning kFastDecode{kFastPlain, kFastLight, kFastPacked, kFastPacked};
constexpr DecodeTuning kSmallDecode{kSmallPlain, kSmallPlain, kSmallPacked, kSmallPacked};

constexpr PrefillTuning kWgmmaPrefill{32, 64, {4, 4, 4, 4, 4, 4, 8, 8}, 16, 192, 384, 256};
constexpr PrefillTuning kPrefill{64, 128, {4, 4, 4, 4, 4, 4, 8, 8}, 16, 192, 384, 256};
constexpr PrefillTuning kSmallPrefill{64, 128, {4, 4, 8, 4, 4, 4, 4, 4}, 4, 192, 384, 256};

constexpr MlaTuning kMla{96, 16, 96, 96, 128, 32};

constexpr KdaTuning kKda{
    {{0, 4, 1030}, {0, 2, 880}, {1, 2, 680}, {2, 4, 620}, {2, 2, 570}}, 5000, 1500, 8};

constexpr Tuning kRows[] = {
    {61, kFromHopper, kDecode, kPrefill, kMla, kKda},
    {70, kFromHopper, kDecode, kPrefill, kMla, kKda},
    {75, kFromHopper, kSmallDecode, kSmallPrefill, kMla, kKda},
    {80, kFromHopper, kDecode, kPrefill, kMla, kKda},
    {86, kFromHopper, kSmallDecode, kSmallPrefill, kMla, kKda},
    {87, kFromHopper, kDecode, kPrefill, kMla, kKda},
    {89, kFromHopper, kSmallDecode, kSmallPrefill, kMla, kKda},
    {90, "measured on H100 80GB HBM3 (decode) and H200", kDecode, kWgmmaPrefill, kMla, kKda},
    {90, "measured on H200", kFastDecode, kWgmmaPrefill, kMla, kKda, "H200"},
    {100, kFromHopper, kDecode, kPrefill, kMla, kKda},
    {103, kFromHopper, kDecode, kPrefill, kMla, kKda},
    {110, kFromHopper, kDecode, kPrefill, kMla, kKda},
    {120, kFromHopper, kSmallDecode, kSmallPrefill, kMla, kKda},
    {121, kFromHopper, kSmallDecode, kSmallPrefill, kMla, kKda},
};

}  // namespace

const Tuning& tuning_for(int sm, const std::string& card) {
  const Tuning* found = kRows;
  for (const Tuning& row : kRows) {
    if (row.sm <= sm && card.find(row.card) != card.npos) found = &row;
  }
  return *found;
}

}  // namespace fatattn
