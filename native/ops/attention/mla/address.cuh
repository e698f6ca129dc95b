// Where a query or a key lies in global memory, whether its rope channels are joined or apart.
#pragma once

#include "fatkernels/ptx/copy.cuh"
#include "ops/attention/mla/params.h"

namespace fatattn::kernels::mla {

using namespace fk::ptx;

struct RowAddress {
  const char *latent, *rope;

  FK_DEVICE RowAddress of_lane(int lane) const {
    const auto taken = [lane](const char* address) {
      return bit_cast<const char*>(__shfl_sync(kAllLanes, bit_cast<uint64_t>(address), lane));
    };
    return {taken(latent), taken(rope)};
  }

  FK_DEVICE void prefetch_if(bool is_wanted) const {
#pragma unroll
    for (int line = 0; line < 2 * kLatentDim / 128; ++line)
      prefetch_line_if(is_wanted, latent + 128 * line);
    prefetch_line_if(is_wanted, rope);
  }
};

struct KeyPlace {
  int32_t outer, token;

  // Without a page table, `page` may be anything.
  static FK_DEVICE KeyPlace of(const MlaParams& params, int32_t request, int32_t key,
                               uint32_t page) {
    const AttentionProblem& problem = params.problem;
    return {problem.page_table ? int32_t(fk::min(page, uint32_t(problem.pages - 1))) : request,
            params.config.page_size.remainder(key)};
  }

  FK_DEVICE RowAddress address(const MlaParams& params) const {
    return {params.problem.k.at(outer, token, 0), params.config.k_rope.at(outer, token, 0)};
  }
};

}  // namespace fatattn::kernels::mla
