// What the host tells the SIMT prefill kernel.
#pragma once

#include "ops/attention/common/params.h"

namespace fatattn {

constexpr int kPrefillSimtRows = 64;
constexpr int kPrefillSimtThreads = 256;
constexpr int kPrefillSimtValueDims[] = {64, 128, 256};  // output channels per block, by variant

struct PrefillSimtConfig {
  int64_t row_blocks;              // over the whole batch
  int64_t row_blocks_per_request;  // zero: packed tightly, and found by searching cu_seqlens_q
  int32_t value_blocks;
};

}  // namespace fatattn
