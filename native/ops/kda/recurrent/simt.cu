// The gated delta rule token by token, in fp32. It takes every problem, but most steps go to
// step.cuh.
//
// A block takes some rows of one state. Its four warps each read one input for a few tokens, and
// leave it in shared memory ready for use. Every thread holds 16 channels of two rows.
#include "fatkernels/ptx/copy.cuh"
#include "fatkernels/ptx/variants.h"
#include "ops/kda/recurrent/step.cuh"

namespace fatattn::kernels {
namespace {

// A vec8 as it was loaded: nothing waits for it until it is decoded.
struct PendingVec8 {
  Words<16> low, high;

  static FK_DEVICE bool is_packed(const RowLayout& layout) {
    return layout.alignment == 16 && layout.channels % kVec8 == 0;
  }

  FK_DEVICE void fetch(const RowLayout& layout, const char* row, int first) {
    low = high = {};
    if (first >= layout.channels) return;
    const char* source = row + first * layout.channel_stride;
    if (is_packed(layout)) {
      low = load_as<Words<16>>(source);
      if (layout.format == Type::kF32) high = load_as<Words<16>>(source + 16);
      return;
    }
#pragma unroll
    for (int i = 0; i < kVec8; ++i, source += layout.channel_stride) {
      if (first + i >= layout.channels) continue;
      (i < 4 ? low : high).word[i % 4] = load_float_bits(layout.format, source);
    }
  }

  FK_DEVICE Vec8 decode(const RowLayout& layout) const {
    const bool has_pairs = is_packed(layout) && layout.format != Type::kF32;
    Vec8 vec8;
#pragma unroll
    for (int i = 0; i < kVec8; ++i) {
      const uint32_t bits =
          has_pairs ? low.word[i / 2] >> i % 2 * 16 : (i < 4 ? low : high).word[i % 4];
      vec8.values[i] = float_from_bits(layout.format, bits);
    }
    return vec8;
  }
};

enum Input { kQuery, kKey, kGate, kValue };

template <int kDim>
class TokenLoader {
 public:
  static constexpr int kRounds = 4;
  static constexpr int kLanes = kDim / kVec8;  // of a warp, for one token
  static constexpr int kTokens = kRounds * kWarpSize / kLanes;

  // Value rows are counted from the block's first.
  struct Tile {
    alignas(16) float inputs[4][kTokens][kDim];
    float strength[kTokens];
  };

  FK_DEVICE TokenLoader(const KdaProblem& problem, const Sequence<int64_t>& sequence, int head,
                        int first_row)
      : problem_(problem),
        sequence_(sequence),
        input_(warp_id()),
        rows_(input_ == kQuery  ? problem.q
              : input_ == kKey  ? problem.k
              : input_ == kGate ? problem.g
                                : problem.v),
        head_(head),
        channel_(lane_id() % kLanes * kVec8),
        first_(input_ != kValue                 ? channel_
               : channel_ < kda_simt_rows(kDim) ? first_row + channel_
                                                : kMaxKdaDim) {
    if (input_ != kGate) return;
    bias_.fetch(problem.dt_bias.layout, problem.dt_bias.at(0, 0, head), channel_);
    if (problem.a_log.is_array()) {
      rate_bits_ = load_float_bits(problem.a_log.type,
                                   problem.a_log.data + head * problem.a_log.head_stride);
    }
  }

  FK_DEVICE void fetch(int64_t first_token) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int64_t token =
          sequence_.first + fk::min(first_token + token_in_tile(round), sequence_.tokens - 1);
      const int head = input_ <= kKey ? head_ / problem_.group : head_;
      pending_[round].fetch(rows_.layout, rows_.at(sequence_.outer, token, head), first_);
      if (input_ != kValue) continue;
      beta_bits_[round] = load_float_bits(problem_.beta.layout.format,
                                          problem_.beta.at(sequence_.outer, token, head));
    }
  }

  // Of what was fetched last.
  FK_DEVICE void prepare(Tile& tile) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int token = token_in_tile(round);
      Vec8 vec8 = pending_[round].decode(rows_.layout);
      if (input_ <= kKey) {
        normalize(vec8);
      } else if (input_ == kGate) {
        turn_into_decays(vec8);
      } else if (channel_ == 0) {
        tile.strength[token] = problem_.write_strength(
            float_from_bits(problem_.beta.layout.format, beta_bits_[round]));
      }
      store_as(reinterpret_cast<char*>(&tile.inputs[input_][token][channel_]),
               bit_cast<Words<32>>(vec8));
    }
  }

 private:
  static FK_DEVICE int token_in_tile(int round) { return (round * kWarpSize + lane_id()) / kLanes; }

  FK_DEVICE void normalize(Vec8& vec8) const {
    float squares = 0;
#pragma unroll
    for (const float x : vec8.values) squares += x * x;
    const float factor = problem_.normalizer(lanes_sum<1, kLanes>(squares));
#pragma unroll
    for (float& x : vec8.values) x *= factor;
  }

  FK_DEVICE void turn_into_decays(Vec8& vec8) const {
    const Vec8 bias = bias_.decode(problem_.dt_bias.layout);
    const float rate = expf(float_from_bits(problem_.a_log.type, rate_bits_));
#pragma unroll
    for (int i = 0; i < kVec8; ++i) {
      vec8.values[i] = expf(problem_.log_decay(vec8.values[i] + bias.values[i], rate));
    }
  }

  const KdaProblem& problem_;
  const Sequence<int64_t>& sequence_;
  const int input_;
  const Rows& rows_;
  const int head_, channel_, first_;
  PendingVec8 pending_[kRounds], bias_ = {};
  uint32_t beta_bits_[kRounds] = {}, rate_bits_ = 0;
};

// Neighbouring lanes share two rows, in runs of four channels.
template <int kDim>
class StateRows {
 public:
  static constexpr int kLanes = kDim / 16;

  FK_DEVICE StateRows(const KdaProblem& problem, int head, int first_row)
      : problem_(problem), head_(head), first_row_(first_row) {}

  FK_DEVICE void load(int64_t slot) {
    const Rows& from = problem_.initial_state;
    if (!from) return;
    if (!has_quads(from)) {
      for_each_element(from, slot, [&](char* row, int i, float& x) { x = from.read(row, i); });
    } else if (from.layout.format == Type::kF32) {
      for_each_quad(from, slot, 4, [](char* source, float4& x) { x = load_as<float4>(source); });
    } else {
      for_each_quad(from, slot, 2, [](char* source, float4& x) {
        const auto pairs = load_as<Words<8>>(source);
        x = {from_bf16(pairs.word[0]), from_bf16(pairs.word[0] >> 16), from_bf16(pairs.word[1]),
             from_bf16(pairs.word[1] >> 16)};
      });
    }
  }

  FK_DEVICE void store(int64_t slot) {
    const Rows& to = problem_.final_state;
    if (!to || slot < 0) return;
    if (!has_quads(to)) {
      for_each_element(to, slot, [&](char* row, int i, float x) { to.write(row, i, x); });
    } else if (to.layout.format == Type::kF32) {
      for_each_quad(to, slot, 4, [](char* target, float4 x) { store_as(target, x); });
    } else {
      for_each_quad(to, slot, 2, [](char* target, float4 x) {
        store_as(target,
                 Words<8>{{to_pair(Type::kBf16, x.x, x.y), to_pair(Type::kBf16, x.z, x.w)}});
      });
    }
  }

  template <class Tile>
  FK_DEVICE void advance(const Tile& tile, int token, char* out) {
    const auto input = [&](Input which, int quad) {
      return *reinterpret_cast<const float4*>(&tile.inputs[which][token][channel(quad)]);
    };
    float4 keys[4];
    float recalled[2] = {}, outputs[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4 decay = input(kGate, i / 2);
      float4& x = state_[i % 2][i / 2];
      x = {x.x * decay.x, x.y * decay.y, x.z * decay.z, x.w * decay.w};
      add_dot(recalled[i % 2], x, keys[i / 2] = input(kKey, i / 2));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float error =
          tile.inputs[kValue][token][own_row(row)] - lanes_sum<1, kLanes>(recalled[row]);
      const float update = tile.strength[token] * error;
#pragma unroll
      for (int quad = 0; quad < 4; ++quad) {
        const float4 k = keys[quad];
        float4& x = state_[row][quad];
        x = {x.x + update * k.x, x.y + update * k.y, x.z + update * k.z, x.w + update * k.w};
        add_dot(outputs[row], x, input(kQuery, quad));
      }
      outputs[row] = problem_.scale * lanes_sum<1, kLanes>(outputs[row]);
    }
    write(out, threadIdx.x % 2 ? outputs[1] : outputs[0]);
  }

  // The first two of the lanes write a row each.
  FK_DEVICE void write(char* out, float value) const {
    const int row = first_row_ + own_row(threadIdx.x % 2);
    if (threadIdx.x % kLanes < 2 && row < problem_.value_dim()) problem_.out.write(out, row, value);
  }

 private:
  static FK_DEVICE int own_row(int i) { return threadIdx.x / kLanes * 2 + i; }
  static FK_DEVICE int channel(int quad) { return 4 * (quad * kLanes + threadIdx.x % kLanes); }

  static FK_DEVICE bool has_quads(const Rows& states) {
    return states.layout.alignment == 16 && states.layout.channels % 4 == 0;
  }

  static FK_DEVICE void add_dot(float& sum, float4 a, float4 b) {
    sum = fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
  }

  template <class Action>
  FK_DEVICE void for_each_quad(const Rows& states, int64_t slot, int bytes, Action action) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = first_row_ + own_row(i / 4), first = channel(i % 4);
      char* address = states.at<int64_t>(slot, row, head_) + bytes * first;
      if (row < problem_.value_dim() && first < problem_.dim())
        action(address, state_[i / 4][i % 4]);
    }
  }

  template <class Action>
  FK_DEVICE void for_each_element(const Rows& states, int64_t slot, Action action) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int row = first_row_ + own_row(i / 16), index = channel(i / 4 % 4) + i % 4;
      if (row >= problem_.value_dim() || index >= problem_.dim()) continue;
      action(states.at<int64_t>(slot, row, head_), index, (&state_[i / 16][i / 4 % 4].x)[i % 4]);
    }
  }

  const KdaProblem& problem_;
  const int head_, first_row_;
  float4 state_[2][4] = {};
};

}  // namespace

// The grid's blocks are numbered by sequence, head and rows.
template <int kDim>
__global__ void __launch_bounds__(kKdaSimtThreads, 3)
    kda_simt(const FK_GRID_CONSTANT KdaParams params) {
  using Loader = TokenLoader<kDim>;
  __shared__ typename Loader::Tile tile;
  const KdaProblem& problem = params.problem;
  const int64_t block = int64_t(blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned row_blocks = params.config.value_blocks, per_sequence = row_blocks * problem.heads;
  const int64_t index = block / per_sequence;
  const unsigned within = unsigned(block - index * per_sequence);
  const int head = within / row_blocks, first_row = within % row_blocks * kda_simt_rows(kDim);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (index >= problem.sequences()) return;

  const Sequence<int64_t> sequence = problem.sequence(index, problem.start_slot(index));
  const auto out = [&](int64_t token) {
    return problem.out.at(sequence.outer, sequence.first + token, head);
  };
  StateRows<kDim> state(problem, head, first_row);
  if (sequence.is_padding()) {
    for (int64_t token = 0; token < sequence.tokens; ++token) state.write(out(token), 0);
    return;
  }
  Loader loader(problem, sequence, head, first_row);
  if (sequence.tokens > 0) loader.fetch(0);
  state.load(sequence.slot);
  // Token -1 is for a sequence with none, whose state is still copied.
  for (int64_t token = sequence.tokens ? 0 : -1; token < sequence.tokens; ++token) {
    if (token % Loader::kTokens == 0) {
      __syncthreads();
      loader.prepare(tile);
      __syncthreads();
      if (token + Loader::kTokens < sequence.tokens) loader.fetch(token + Loader::kTokens);
    }
    if (token >= 0) state.advance(tile, int(token % Loader::kTokens), out(token));
    state.store(problem.slot_after(index, token, sequence.tokens, sequence.slot));
  }
}

FK_GROUP(kda_simt) {
  return numbered_variants<kKdaSimtDims + kStepVariants>([](auto index) {
    constexpr int kStep = index - kKdaSimtDims;
    if constexpr (kStep < 0) {
      return kda_simt<(64 << index)>;
    } else {
      return kda_step < (kStep & kWideStep ? 256 : 128),
             kStep & kBf16Step ? Type::kBf16 : Type::kF32, kStep & kDraftsStep ? kStepDrafts : 1 > ;
    }
  });
}

}  // namespace fatattn::kernels
