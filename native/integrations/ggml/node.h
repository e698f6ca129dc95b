// ggml's FLASH_ATTN_EXT node as the arguments of fatattn_attention.
#pragma once

#include <fatattn/fatattn.h>

#include "ggml.h"

namespace fatattn_ggml {

// The node's `src`.
enum Source { kQ, kK, kV, kMask, kSinks, kKvRows, kKnownSources };
// Its `op_params`. The last two are hints, which do not change the result.
enum Parameter { kScale, kMaxBias, kSoftcap, kPrecision, kMostVisibleKeys, kKnownParameters };

// Why the node has no such arguments, or null.
const char* refusal(const ggml_tensor& node);

// For a node without a refusal. `call` is left empty.
fatattn_attention_args arguments(const ggml_tensor& node);

// The same before ggml has placed the tensors: the addresses are only as aligned as the real ones.
fatattn_attention_args unplaced_arguments(const ggml_tensor& node);

}  // namespace fatattn_ggml
