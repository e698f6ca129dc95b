// An array as a decode step's kernels get it. Most of a small step's time goes to fetching code and
// parameters, and strides of 32 bits halve both.
#pragma once

#include <initializer_list>

#include "common/views.h"
#ifdef __CUDACC__
#include "fatkernels/ptx/copy.cuh"
#endif

namespace fatattn {

struct StepRows {
  char* data;
  int32_t outer_stride, token_stride, head_stride, channel_stride;
  Type type;

  StepRows(const Rows& rows)
      : data(rows.data),
        outer_stride(int32_t(rows.outer_stride)),
        token_stride(int32_t(rows.token_stride)),
        head_stride(int32_t(rows.head_stride)),
        channel_stride(int32_t(rows.layout.channel_stride)),
        type(rows.layout.format) {}

  static bool can_hold(std::initializer_list<const Rows*> arrays) {
    for (const Rows* rows : arrays) {
      for (const int64_t stride : {rows->outer_stride, rows->token_stride, rows->head_stride,
                                   rows->layout.channel_stride}) {
        if (stride != int32_t(stride)) return false;
      }
    }
    return true;
  }

#ifdef __CUDACC__
  FK_DEVICE char* at(int32_t outer, int32_t token, int32_t head, int32_t channel) const {
    using ptx::stepped;
    return stepped(stepped(stepped(stepped(data, outer, outer_stride), head, head_stride), channel,
                           channel_stride),
                   token, token_stride);
  }

  // An element's bits, which nothing waits for until value() reads them. Zero if there is no array.
  FK_DEVICE uint32_t fetch(bool is_wanted, const char* element) const {
    return load_float_bits_if(is_wanted && type != Type::kNone, type, element);
  }
  FK_DEVICE float value(uint32_t bits) const { return widened(type, bits); }

  FK_DEVICE void store(bool is_wanted, char* element, float x) const {
    ptx::store_if(is_wanted && type == Type::kF32, element, bit_cast<Words<4>>(x));
    ptx::store_if(is_wanted && type != Type::kF32, element,
                  type == Type::kF16 ? to_f16(x) : to_bf16(x));
  }
#endif
};

}  // namespace fatattn
