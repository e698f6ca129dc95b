// A call's options, after the environment has supplied the defaults.
#pragma once

#include <string>

#include "fatattn/fatattn.h"

namespace fatattn {

enum class Tier {
  kAny = 0,
  kCpu = FATATTN_TIER_CPU,
  kSimt = FATATTN_TIER_SIMT,
  kMma = FATATTN_TIER_MMA,
  kWgmma = FATATTN_TIER_WGMMA,
  kTcgen05 = FATATTN_TIER_TCGEN05,
};

constexpr const char* kTierNames[] = {"auto", "cpu", "simt", "mma", "wgmma", "tcgen05"};

constexpr const char* name_of(Tier tier) { return kTierNames[int(tier)]; }

// Whether an architecture has a tier's instructions.
constexpr bool has_tier(int sm, Tier tier) {
  switch (tier) {
    case Tier::kSimt: return true;
    case Tier::kMma: return sm >= 80;
    case Tier::kWgmma: return sm == 90;
    case Tier::kTcgen05: return sm / 10 == 10;
    default: return false;
  }
}

constexpr int kMaxSplits = 1024;

struct Options {
  Tier tier = Tier::kAny;
  int as_arch = 0;  // zero: the card as it is
  int splits = 0;   // zero: chosen here
  bool strict = false;
  bool batch_invariant = false;
  bool allow_unverified = false;
  bool validate = false;

  // Only the environment sets these.
  std::string tuning_file;
  bool logs_calls = false;
  std::string call_log_file;  // empty: the log is printed
};

}  // namespace fatattn
