// One fp32, fp16 or bf16 element on its way. The loads are the same for each type: with a choice
// of loads into one register, each would wait for the one before.
#pragma once

#include "common/formats.h"
#include "fatkernels/ptx/copy.cuh"

namespace fatattn::kernels {

struct PendingFloat {
  uint32_t low, high;

  FK_DEVICE void fetch(Type type, const char* global) {
    low = __ldca(reinterpret_cast<const uint16_t*>(global));
    high = __ldca(reinterpret_cast<const uint16_t*>(global) + (type == Type::kF32));
  }

  // Or zero.
  static FK_DEVICE PendingFloat fetched_if(bool is_wanted, Type type, const char* global) {
    return {ptx::load_if(is_wanted && type != Type::kNone, global, uint16_t{0}),
            ptx::load_if(is_wanted && type == Type::kF32, global + 2, uint16_t{0})};
  }

  FK_DEVICE float value(Type type) const { return widened(type, high << 16 | low); }
};

}  // namespace fatattn::kernels
