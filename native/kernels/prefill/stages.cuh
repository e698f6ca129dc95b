// The shared memory of the wgmma kernel: rings of items, K tiles and V tiles, and the queries.
#pragma once

#include "core/prefill.h"
#include "device/barrier.cuh"
#include "device/wgmma.cuh"

namespace fatattn::kernels::prefill {

using namespace device;

constexpr int kItemStages = 4;

template <int kVariant, bool kIsBf16Type, bool kGathersRows>
struct WgmmaConfig {
  static constexpr bool kIsBf16 = kIsBf16Type, kGathers = kGathersRows;
  static constexpr int kDim = kPrefillWgmmaVariants[kVariant].dim;
  static constexpr int kValueDim = kPrefillWgmmaVariants[kVariant].value_dim;
  static constexpr int kKeys = kPrefillWgmmaVariants[kVariant].keys;
  static constexpr int kStages = kPrefillWgmmaVariants[kVariant].stages;
  static constexpr int kConsumers = kPrefillWgmmaVariants[kVariant].warpgroups;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kFeedWarps = kGathers ? 2 : 1;  // for each of K and V
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;

  static constexpr bool kHoldsQueries = kDim <= 128 && kConsumers == 2;  // in registers
  static constexpr int kProducerRegisters = kGathers ? 56 : kConsumers == 3 ? 32 : 40;
  static constexpr int kConsumerRegisters = (512 - kProducerRegisters) / kConsumers / 8 * 8;
  static constexpr bool kTraces = kVariant == 5;

  struct Header {
    Ring<kStages> tiles[2];  // K and V
    Ring<kItemStages> items;
    Barrier edge_landed;
    TiledWork work[kItemStages];  // one with no rows is the last
    float query_factors[kConsumers * kWarpgroupRows];
  };
  static_assert(sizeof(Header) <= kPrefillWgmmaHeaderBytes);

  static FATATTN_DEVICE Header& header() { return *reinterpret_cast<Header*>(shared_at(0)); }

  static FATATTN_DEVICE SharedTile<kWarpgroupRows> queries(int consumer) {
    return {shared_at(kPrefillWgmmaHeaderBytes + consumer * 2 * kWarpgroupRows * kDim)};
  }
  static FATATTN_DEVICE SharedTile<kKeys> keys(int stage) {
    return {queries(kConsumers).data + stage * 2 * kKeys * kDim};
  }
  static FATATTN_DEVICE SharedTile<kKeys> values(int stage) {
    return {keys(kStages).data + stage * 2 * kKeys * kValueDim};
  }
};

}  // namespace fatattn::kernels::prefill
