// What the mma tier cannot do on Turing.
#pragma once

#include "ops/attention/common/kernel.h"

namespace fatattn {

inline bool loads_turing_code(Group group, const Target& target) {
  const Image* image = target.image(group);
  return image && image->sm < 80;
}

// A later card that loads Turing's PTX gets only what Turing would.
inline bool is_turing(Group group, const Target& target) {
  return target.sm < 80 || loads_turing_code(group, target);
}

inline int shared_bytes_for(Group group, const Target& target) {
  return is_turing(group, target) ? kTuringSharedBytes : target.shared_bytes_per_block;
}

inline constexpr char kTuringRefusal[] = "Turing's tensor cores lack bf16; use fp16";

// A bf16 query alone is no obstacle: a power of two brings it into fp16's range.
inline const char* turing_refusal(Group group, const AttentionProblem& problem,
                                  const Target& target) {
  const bool has_bf16 =
      problem.k.layout.format == Type::kBf16 || problem.v.layout.format == Type::kBf16;
  return has_bf16 && is_turing(group, target) ? kTuringRefusal : nullptr;
}

// The TU116 and TU117 chips run mma.sync, but slowly. Only their names tell them apart.
inline bool lacks_tensor_cores(const Device& device) {
  if (device.sm != 75) return false;
  const std::string name = concat(" ", device.name);
  for (const char* model : {"GTX 16", "MX450", "MX550", "CMP 30HX", " T400", " T500", " T550",
                            " T600", " T1000", " T1200", " T2000"}) {
    if (name.find(model) != std::string::npos) return true;
  }
  return false;
}

}  // namespace fatattn
