#pragma once

#include <cstdint>

namespace fk {

// What the driver makes of an array's shape, for TMA.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

}  // namespace fk
