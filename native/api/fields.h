// Arguments that several operations read in the same way.
#pragma once

#include "api/tensor.h"

namespace fatattn {

constexpr int64_t kMaxHeads = 1 << 20;
constexpr int64_t kMaxSequences = int64_t{1} << 32;  // times the heads, they stay in 64 bits

// An array of [outer, token, head, channel], or packed [token, head, channel].
Rows rows_of(const Tensor& tensor, const RowLayout& layout);

int64_t sequence_count(const Tensor& offsets);

void check_head_size(const Tensor& tensor, int64_t channels, int limit);

// From an optional hint such as max_seqlen_q.
int64_t likely_length(const char* name, int64_t hint, bool is_fixed_by_shape, int64_t most);

bool read_flag(const char* name, int32_t value);

// A finite number that a presence bit marks.
float read_number(const char* name, bool is_present, float value, float otherwise);

// Of an RMS norm.
float read_epsilon(uint32_t present, float value);

// `k_scale` or `v_scale`: a number marked by a presence bit, an array, or neither.
HeadValues read_scale(const char* name, bool has_number, float number, const Tensor& array,
                      int64_t kv_heads);

}  // namespace fatattn
