#pragma once

#include "ops/kda/conv.h"
#include "ops/kda/norm.h"

namespace fatattn {

constexpr int kNeighbourThreads = 128;
enum NeighbourVariant { kConvVariant, kConvF16Variant, kConvBf16Variant, kNormVariant, kQuadNormVariant };

}  // namespace fatattn
