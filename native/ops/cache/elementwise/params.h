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
  kPackingVariant,
  kAppendVariants  // the first; one for each of kAppendFormats that only stores, and one that
                   // rotates
};

// With none, the caches are fp16 or bf16.
constexpr Type kAppendFormats[] = {Type::kNone, Type::kE4m3, Type::kQ8_0, Type::kQ4_0};

struct AppendParams {
  RotaryProblem problem;
  Divisor page_size;
  int32_t lane_bits;         // a row's lanes are two to this power
  uint32_t first_blocks[4];  // of each part's heads, and their end
};

}  // namespace fatattn
