// Partial results in shared memory. A row's record is kDim sums, and then its SoftmaxState.
#pragma once

#include "ops/attention/common/partial.cuh"

namespace fatattn::kernels {

// Up to 16 sets of records, each with one for every row. In bytes.
struct RecordSets {
  int first, stride;
  int count;
};

template <int kDim>
constexpr int kRecordBytes = 4 * KeySplit::floats_per_record(kDim);

// Four channels of one row, over all the sets. Each half of a warp must ask for one row, and its
// lane i works out the weight of set i.
template <int kDim>
FK_DEVICE Partial merged_records(RecordSets sets, int row, int channel) {
  constexpr int kBatch = 4;
  const auto record_of = [&](int set) {
    return shared_at(sets.first + fk::min(set, sets.count - 1) * sets.stride +
                     row * kRecordBytes<kDim>);
  };
  const auto own = load_as<SoftmaxState>(record_of(lane_id() % 16) + 4 * kDim);
  Partial total;
  total.state.reference = lanes_max<1, 16>(own.reference);
  const float own_weight =
      lane_id() % 16 < sets.count ? fast_exp(own.reference - total.state.reference) : 0;
  total.state.sum = lanes_sum<1, 16>(own.sum * own_weight);
#pragma unroll 1
  for (int base = 0; base < sets.count; base += kBatch) {
#pragma unroll
    for (int set = base; set < base + kBatch; ++set) {
      total.add_sums(load_as<float4>(record_of(set) + 4 * channel),
                     __shfl_sync(kAllLanes, own_weight, set, 16));
    }
  }
  return total;
}

}  // namespace fatattn::kernels
