#pragma once

#include "api/tensor.h"
#include "ops/attention/problem.h"

namespace fatattn {

// An optional result with one fp32 for each row, such as the LSE.
Rows read_row_values(const Tensor& values, const Tensor& q);

// Checks everything about an attention call that can be known without reading an array.
AttentionProblem read_attention(const fatattn_attention_args& args, Purpose purpose);

// The same for mla, which is attention over one KV head.
AttentionProblem read_mla(const fatattn_mla_args& args, Purpose purpose);

}  // namespace fatattn
