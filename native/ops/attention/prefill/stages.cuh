// The shared memory of the wgmma kernel: pipelines of items, queries, K tiles and V tiles.
#pragma once

#include "fatkernels/ptx/barrier.cuh"
#include "fatkernels/ptx/wgmma.cuh"
#include "ops/attention/prefill/scheduler.cuh"

namespace fatattn::kernels::prefill {

using namespace fk::ptx;

constexpr int kItemStages = 4;

template <int kVariant, bool kIsBf16Type, bool kGathersRows, bool kCutsKeys = true>
struct WgmmaTraits {
  static constexpr bool kIsBf16 = kIsBf16Type, kGathers = kGathersRows, kCuts = kCutsKeys;
  static constexpr bool kIsPlain = !kCuts && kIsBf16;  // see kTwinnedKernels
  static constexpr int kDim = kPrefillWgmmaVariants[kVariant].dim;
  static constexpr int kValueDim = kPrefillWgmmaVariants[kVariant].value_dim;
  static constexpr int kSlabs = slabs_for(kDim), kValueSlabs = slabs_for(kValueDim);
  static constexpr bool kIsPaired = kPrefillWgmmaVariants[kVariant].blocks == 2;
  static constexpr int kKeys = kPrefillWgmmaVariants[kVariant].keys;
  static constexpr int kStages = kPrefillWgmmaVariants[kVariant].stages;
  static constexpr int kConsumers = kPrefillWgmmaVariants[kVariant].warpgroups;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kLoaderWarps = kGathers ? 2 : 1;  // for each of K and V
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;

  static constexpr int kQueryStages = kPrefillWgmmaVariants[kVariant].query_stages;
  static constexpr int kQueryWarps = kGathers ? 4 : 2;  // the last of the producer's
  static constexpr bool kCanHandOver = kQueryStages == 2 && !kGathers;

  // As far as registers allow, the queries stay in them, and the softmax of some keys starts early.
  static constexpr bool kHoldsQueries = kDim <= 128 && kConsumers == 2 && !kGathers;
  static constexpr int kEarlyKeys = kValueDim > 128 || (kGathers && kDim > 128) ? 0
                                    : kConsumers == 3                           ? (kCuts ? 0 : 16)
                                    : kGathers || (kDim > 64 && (kCuts || kHoldsQueries)) ? 32
                                                                                          : 64;
  static constexpr int kProducerRegisters = kGathers          ? (kDim == 64 ? 72 : 56)
                                            : kConsumers == 3 ? 32
                                                              : 40;
  static constexpr int kConsumerRegisters = (512 - kProducerRegisters) / kConsumers / 8 * 8;

  struct Header {
    Pipeline<kStages> tiles[2];  // K and V
    Pipeline<kQueryStages> queries;
    Pipeline<kItemStages> items;
    Barrier edge_landed, surveyed;
    Scheduler scheduler;
    PartCombiner combiner;
    PrefillWork work[kItemStages];  // one with no rows is the last
    Mailbox score_mailboxes[kIsPaired ? kConsumerWarps : 1];
    ItemMailbox item_mailbox;
    float query_factors[kConsumers * kWarpgroupRows];
    float parked_references[kConsumers * kWarpgroupRows];
  };
  static_assert(sizeof(Header) <= kPrefillWgmmaHeaderBytes);

  static FK_DEVICE Header& header() { return *reinterpret_cast<Header*>(shared_at(0)); }

  static FK_DEVICE bool is_cut(const PrefillWork& work) {
    return kCuts && uniform(!work.is_whole());
  }

  // Every item with rows takes one stage of each of these.
  static FK_DEVICE PipelineState item_place(uint32_t item) {
    return PipelineState::after<kItemStages>(item);
  }
  static FK_DEVICE PipelineState query_place(uint32_t item) {
    return PipelineState::after<kQueryStages>(item);
  }

  // The 64 rows from `row`, a multiple of 16.
  static FK_DEVICE SharedTile<kWarpgroupRows> queries(int stage, int row) {
    const int index = stage * kConsumers + row / kWarpgroupRows;
    return {shared_at(kPrefillWgmmaHeaderBytes + index * kSlabs * kWarpgroupRows * kSlabRowBytes +
                      row % kWarpgroupRows * kSlabRowBytes)};
  }
  static FK_DEVICE SharedTile<kKeys> keys(int stage) {
    return {queries(kQueryStages, 0).data + stage * kSlabs * kKeys * kSlabRowBytes};
  }
  static FK_DEVICE SharedTile<kKeys> values(int stage) {
    return {keys(kStages).data + stage * kValueSlabs * kKeys * kSlabRowBytes};
  }
  // Where a consumer warp gets the other block's scores.
  static constexpr int kScoreBytes = 4 * 16 * kKeys;
  static FK_DEVICE char* mailed_scores(int warp) {
    return values(kStages).data + warp * kScoreBytes;
  }

  static FK_DEVICE int first_channel(bool of_values = false) {
    return kIsPaired ? rank_in_pair() * (of_values ? kValueDim : kDim) : 0;
  }
};

}  // namespace fatattn::kernels::prefill
