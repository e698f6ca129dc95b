#pragma once

#include "api/call.h"
#include "ops/kda/problem.h"

namespace fatattn {

constexpr int kMaxDrafts = 1024;

// Of an array that starts with [B, T]. Each sequence's slot is its number.
Sequences read_sequences(const Tensor& tokens, const Tensor& offsets, uint32_t present);

int32_t checked_drafts(int64_t tokens);

// Checks what the index arrays hold, where the call does.
void check_sequences(const Call& call, const Sequences& sequences, int32_t slots_each);

// Checks everything that the host can see.
KdaProblem read_kda(const fatattn_kda_args& args, Purpose purpose);

}  // namespace fatattn
