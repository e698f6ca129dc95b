// Whether a call's arrays share bytes. Views that only interleave, such as slices of one fused
// projection, do not.
#pragma once

#include <initializer_list>

#include "fatattn/fatattn.h"

namespace fatattn {

// An array that Tensor has accepted. It need not be given.
struct Named {
  const char* name;
  const fatattn_tensor& array;
};

// False, too, for strides so tangled that a short search cannot tell.
bool share_bytes(const fatattn_tensor& a, const fatattn_tensor& b);

bool is_same_view(const fatattn_tensor& a, const fatattn_tensor& b);

// Whether `entry` is `stack[i]`, for some i.
bool is_entry_of(const fatattn_tensor& entry, const fatattn_tensor& stack);

void expect_apart(const Named& written, const Named& other);

// No byte of an output may belong to an input, to another output, or to two of its own elements.
void expect_apart(std::initializer_list<Named> outputs, std::initializer_list<Named> inputs);

// The part of a workspace that a call uses.
fatattn_tensor bytes_at(void* data, uint64_t count);

}  // namespace fatattn
