// Turns a chunk's gates into log-decays that the tensor cores can add up along the tokens.
//
// They are fp16, in units of 1/256 of a halving, which keeps even the slowest decay out of the
// subnormals. A relative error of 2^-11 matters only where the decay has left nothing.
#pragma once

#include "ops/kda/chunked/chunk.cuh"

namespace fatattn::kernels::kda {

constexpr float kStepsPerHalving = 256;

// Of 64 channels, as B operands. Column g of operand i is channel i of this vec8, so that a
// product leaves lane t with vec8s t and t + 4, which it can read from q and k whole.
FK_DEVICE int gate_vec8() { return fragment_row() / 2 + fragment_row() % 2 * 4; }

struct LogDecays {
  Pair early[kVec8], late[kVec8];  // tokens 2t and 2t+1; the same plus 8

  // Tokens past the end must leave the state as it is.
  FK_DEVICE void keep_first(int tokens) {
    const auto mask = [&](int i) {
      return column_token(i) >= tokens ? 0 : column_token(i + 1) >= tokens ? 0xffffu : ~0u;
    };
#pragma unroll
    for (int i = 0; i < kVec8; ++i) {
      early[i] &= mask(0);
      late[i] &= mask(2);
    }
  }
};

// The A operand that gives token i the sum over j of weight(i, j) times j's log2-decay.
template <class Weight>
FK_DEVICE Matrices token_weights(Weight weight) {
  const int lane = lane_id();
  Matrices weights;
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    const int i = lane / 4 + part % 2 * 8, j = 2 * (lane % 4) + part / 2 * 8;
    weights.pair[part] =
        pack_f16(weight(i, j) / kStepsPerHalving, weight(i, j + 1) / kStepsPerHalving);
  }
  return weights;
}

// log2(1 + 2^x). The polynomial is log2(1 + e) / e on [0, 1], to 4e-4; unlike the hardware's
// logarithm, it stays that accurate for the slowest decays.
FK_DEVICE float softplus2(float x) {
  const float e = fast_exp2(-fabsf(x));
  const float ratio = ((-0.1072555f * e + 0.3664838f) * e - 0.7017495f) * e + 1.4421285f;
  return e * ratio + fmaxf(x, 0);
}

// Bounded gates are sigmoids of 16-bit values, one per channel. The other forms take any
// activation.
enum class GateForm { kBounded, kPerChannel, kPerHead };

// What g + dt_bias is multiplied by first. The header holds dt_bias times this.
FK_DEVICE float gate_slope(const KdaProblem& problem, float rate) {
  return problem.gate == Gate::kSigmoid ? -rate * kLog2e : kLog2e;
}

template <bool kIsBf16, GateForm kForm>
class GateActivation {
 public:
  FK_DEVICE GateActivation(const KdaProblem& problem, int head)
      : problem_(problem), rate_(problem.gate_rate(head)) {}

  // From a tile of gates; `wide_tile` has the second halves of vec8s of fp32.
  FK_DEVICE LogDecays of_tile(const char* tile, const char* wide_tile, int half) const {
    const Vec8s low(tile);
    if (kForm == GateForm::kPerChannel && problem_.g.layout.format == Type::kF32) {
      const Vec8s high(wide_tile);
      return activate<kVec8>(half, [&](int token, int i) {
        return __uint_as_float((i < 4 ? low : high).word(token, i % 4));
      });
    }
    return activate<kVec8>(half, [&](int token, int i) {
      const float2 pair = unpack<kIsBf16>(low.word(token, i / 2));
      return i % 2 ? pair.y : pair.x;
    });
  }

  FK_DEVICE LogDecays of_scalars(const PendingFloat (&gates)[4]) const {
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = gates[i].value(problem_.g.layout.format);
    return activate<1>(0, [&](int token, int) { return values[token]; });
  }

 private:
  // This lane's 16 bytes of each of its four tokens.
  struct Vec8s {
    uint4 tokens[4];

    FK_DEVICE explicit Vec8s(const char* tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        tokens[i] = load_as<uint4>(tile + tile_offset(column_token(i), gate_vec8()));
    }
    FK_DEVICE uint32_t word(int token, int i) const { return (&tokens[token].x)[i]; }
  };

  // Channels past kDistinct repeat the first.
  template <int kDistinct, class Read>
  FK_DEVICE LogDecays activate(int half, Read read) const {
    const auto bias = load_as<Words<32>>(
        reinterpret_cast<char*>(header().gate_bias + 64 * half + kVec8 * gate_vec8()));
    const float slope = gate_slope(problem_, rate_);
    const auto each = [&](auto activation) {
      LogDecays result;
#pragma unroll
      for (int i = 0; i < kVec8; ++i) {
        const auto at = [&](int token) {
          return activation(read(token, i) * slope + __uint_as_float(bias.word[i]));
        };
        result.early[i] = i < kDistinct ? pack_f16(at(0), at(1)) : result.early[0];
        result.late[i] = i < kDistinct ? pack_f16(at(2), at(3)) : result.late[0];
      }
      return result;
    };
    const float depth = problem_.lower_bound * kLog2e * kStepsPerHalving;
    if constexpr (kForm == GateForm::kBounded) {
      const float inverse = fast_reciprocal(depth);
      return each([&](float x) { return fast_reciprocal(fast_exp2(x) * inverse + inverse); });
    } else if (problem_.gate == Gate::kSoftplus) {
      const float factor = -rate_ * kStepsPerHalving;
      return each([&](float x) { return factor * softplus2(x); });
    } else if (problem_.gate == Gate::kSigmoid) {
      return each([&](float x) { return depth * fast_reciprocal(fast_exp2(x) + 1); });
    } else {
      return each([](float x) { return x * kStepsPerHalving; });
    }
  }

  const KdaProblem& problem_;
  const float rate_;
};

}  // namespace fatattn::kernels::kda
