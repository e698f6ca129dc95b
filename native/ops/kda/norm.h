// The gated RMS norm that follows the delta rule.
#pragma once

#include "common/views.h"
#include "ops/kda/activation.h"

namespace fatattn {

struct NormProblem {
  Rows x, gate, out, weight;
  int64_t outers, tokens, heads;  // the leading axes, of which the first ones may be missing
  float epsilon;
  Activation activation;

  FK_HD int channels() const { return int(x.layout.channels); }
  FK_HD int64_t rows() const { return outers * tokens * heads; }

  struct Row {
    char *x, *gate, *out;
  };

  // Unlike Rows::at, it takes a head past 2^31.
  FK_HD Row row(int64_t outer, int64_t token, int64_t head) const {
    const auto at = [&](const Rows& rows) {
      return rows.at(outer, token, 0) + head * rows.head_stride;
    };
    return {at(x), at(gate), at(out)};
  }

  template <class Int>
  FK_HD Row row(Int index) const {
    const Int rest = index / Int(heads);
    return row(rest / Int(tokens), rest % Int(tokens), index % Int(heads));
  }

  FK_HD float normalizer(float squares) const {
    return 1 / sqrtf(squares / float(channels()) + epsilon);
  }

  FK_HD float result(float normalized, float own_weight, float own_gate) const {
    return normalized * own_weight * activated(activation, own_gate);
  }
};

}  // namespace fatattn
