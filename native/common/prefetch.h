// Small inputs that a kernel's idle threads ask L2 for, while its first warp plans.
#pragma once

#include "common/views.h"
#ifdef __CUDACC__
#include "fatkernels/ptx/copy.cuh"
#endif

namespace fatattn {

struct EarlyInput {
  static constexpr int64_t kMostBytes = 1 << 20;

  const char* data;
  int32_t bytes;  // none if there are too many

  // `rows` vectors of `count`, whose last entries reach `beyond` bytes further.
  static EarlyInput of(const Indices& array, int64_t count, int64_t rows, int64_t beyond = 0) {
    const auto [lowest, spanned] = array.extent(count, rows);
    if (!array.data || spanned == 0 || spanned + beyond > kMostBytes) return {};
    return {array.data + lowest, int32_t(spanned + beyond)};
  }

  static EarlyInput of(const Rows& array, int64_t requests, int64_t tokens, int64_t heads) {
    return of({array.data, array.outer_stride, array.token_stride, true, false}, tokens, requests,
              fk::max<int64_t>(heads * array.head_stride - 4, 0));
  }

#ifdef __CUDACC__
  // A line for each thread of the grid, after its block's first warp.
  FK_DEVICE void prefetch() const {
    const int32_t byte = ((threadIdx.x - kWarpSize) * gridDim.x + blockIdx.x) * 128;
    ptx::prefetch_line_if(threadIdx.x >= kWarpSize && byte < bytes, data + byte);
  }
#endif
};

}  // namespace fatattn
