// A team is the warps that do a step together. It has sync(), warp() and warps().
#pragma once

#include "fatkernels/ptx/grid.cuh"

namespace fatattn::kernels {

using namespace fk::ptx;

struct WholeBlock {
  FK_DEVICE void sync() const { __syncthreads(); }
  FK_DEVICE int warp() const { return fresh_warp_id(); }
  FK_DEVICE int warps() const { return warp_count(); }
};

}  // namespace fatattn::kernels
