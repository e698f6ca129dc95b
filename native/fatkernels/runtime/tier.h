// The generations of instructions that kernels are written for.
#pragma once

namespace fk {

enum class Tier { kAny, kCpu, kSimt, kMma, kWgmma, kTcgen05 };

constexpr const char* kTierNames[] = {"auto", "cpu", "simt", "mma", "wgmma", "tcgen05"};

constexpr const char* name_of(Tier tier) { return kTierNames[int(tier)]; }

// Whether an architecture has a tier's instructions.
constexpr bool has_tier(int sm, Tier tier) {
  switch (tier) {
    case Tier::kSimt: return true;
    case Tier::kMma: return sm >= 75;
    case Tier::kWgmma: return sm == 90;
    case Tier::kTcgen05: return sm / 10 == 10;
    default: return false;
  }
}

}  // namespace fk
