// The calls that share a row of a tuning file, or of the call log.
#pragma once

#include <tuple>

#include "common/formats.h"

namespace fatattn {

enum class Operation {
  kAttention,
  kMla,
  kKda,
  kAppendKv,
  kQuantize,
  kDequantize,
  kMerge,
  kShortConv,
  kGatedNorm,
  kSparseMla,
  kAppendLatent,
  kSelectKeys
};

inline constexpr const char* kOperationNames[] = {
    "attention", "mla",        "kda",        "append_kv",  "quantize",      "dequantize",
    "merge",     "short_conv", "gated_norm", "sparse_mla", "append_latent", "select_keys"};

constexpr const char* name_of(Operation operation) { return kOperationNames[int(operation)]; }

// As far as the host knows it. What does not apply to an operation is zero.
struct CallShape {
  Operation operation;
  Type dtype, k_format, v_format;
  int64_t heads, kv_heads, dim, value_dim;
  int64_t batch;     // packed tokens count as so many sequences of the longest length
  int64_t queries;   // the most in one sequence
  int64_t capacity;  // the most keys that one sequence's queries could see

  // The lengths are rounded up to powers of two.
  auto shape_class() const {
    const auto bits = [](int64_t count) { return count > 1 ? 64 - __builtin_clzll(count - 1) : 0; };
    return std::tuple(operation, dtype, k_format, v_format, heads, kv_heads, dim, value_dim,
                      bits(batch), bits(queries), bits(capacity));
  }
};

using ShapeClass = decltype(CallShape().shape_class());

}  // namespace fatattn
