#pragma once

#include "ops/cache/merge.h"
#include "ops/cache/packing.h"
#include "ops/cache/padding.h"
#include "ops/cache/problem.h"
#include "ops/cache/rotary.h"

namespace fatattn {

constexpr int kCacheThreads = 128;
enum CacheVariant {
  kConvertVariant,
  kMergeVariant,
  kPaddingVariant,
  kRotaryVariant,
  kRotaryVec8Variant,
  kPackingVariant
};

}  // namespace fatattn
