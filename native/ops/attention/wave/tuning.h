// What the one-wave kernels' model of time knows. It is a fit to 235 timings on an H200, and within
// 13% of nine in ten.
#pragma once

#include "common/namespace.h"

namespace fatattn {

struct WaveCosts {
  float fixed_us;    // to start and to end
  float tile_us[3];  // with one, two or three groups
};

// For each of kWaveVariants.
constexpr WaveCosts kWaveCosts[] = {
    {8.1f, {1.0f, 1.28f, 2.0f}},
    {8.1f, {0.72f, 0.9f, 1.2f}},
    {8.1f, {0.71f, 0.85f, 1.5f}},
    {8.1f, {0.77f, 1.08f}},
};
constexpr WaveCosts kLatentWaveCosts{6.2f, {0.9f}};

constexpr float kCellUs = 0.017f;  // to combine each of a block's
constexpr int kLoadingStages = 3;  // with more, memory only queues

// Where heads share lines of L2, these kernels take longer to read the cache, and others longer
// yet.
constexpr float kSharingSlowdown = 1.1f, kOthersSharingSlowdown = 1.25f, kOthersFixedUs = 5;

// The other kernels, for requests that they must cut: prefill against its own model, and mla_wgmma.
constexpr float kCutPrefillSlowdown = 1.1f;
constexpr float kCutLatentUs = 26, kCutLatentKeyUs = 0.033f;

}  // namespace fatattn
