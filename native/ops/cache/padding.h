// Zeroes the packed rows of a result that lie before the first sequence or after the
// last.
#pragma once

#include "common/views.h"

namespace fatattn {

struct PaddingProblem {
  Rows out, lse;
  Indices cu_seqlens;
  int64_t batch, tokens, heads;

  // The host cannot know how many rows there are, so a fixed count of warps takes turns at them.
  FK_HD int64_t warps() const { return fk::min<int64_t>(tokens * heads, 512); }
  FK_HD int64_t units() const { return warps() * kWarpSize; }

  FK_HD void run(int64_t unit) const {
    const int64_t first = cu_seqlens.bounded<PlainLoad>(int64_t{0}, tokens);
    const int64_t used = fk::max(cu_seqlens.bounded<PlainLoad>(batch, tokens), first) - first;
    const int lane = int(unit % kWarpSize);
    for (int64_t row = unit / kWarpSize; row < (tokens - used) * heads; row += warps()) {
      const int64_t token = row / heads < first ? row / heads : row / heads + used;
      const int head = int(row % heads);
      for (int channel = lane; channel < out.layout.channels; channel += kWarpSize)
        out.write(out.at<int64_t>(0, token, head), channel, 0);
      if (lane == 0 && lse.data) store_as(lse.at<int64_t>(0, token, head), -kInfinity);
    }
  }
};

}  // namespace fatattn
