// Decode's arithmetic on mma.sync. Lane (g, t) scores keys g and g + 8 against rows 2t and 2t + 1
// of each eight.
//
// bf16 caches multiply in bf16 and all others in fp16. A query keeps its range there by a
// power-of-two scale, and any greater precision by a second term.
#pragma once

#include "common/raw_vec8.cuh"
#include "fatkernels/ptx/copy.cuh"
#include "ops/attention/decode/mma_scores.cuh"
#include "ops/attention/decode/mma_values.cuh"

namespace fatattn::kernels {

template <const auto& kVariants, int kVariant>
class MmaEngine {
 public:
  static constexpr int kDim = kVariants[kVariant].dim;
  static constexpr int kRows = kVariants[kVariant].rows;
  static constexpr int kMaxThreads = kVariants[kVariant].max_threads;
  static constexpr Type kSpecialized = kVariants[kVariant].specialized;
  static constexpr bool kIsTurings = kVariants[kVariant].is_turings;
  static constexpr int kRowBytes = 2 * kDim;
  static constexpr int kTiles = kRows / 8;

  using Scores = Dots<kTiles>;

  // Returns the factor that undoes the scales of the query and the keys.
  static FK_DEVICE float stage_query(const DecodeParams& params, int row, int vec8,
                                     const RawVec8& query) {
    const Type k_format = params.problem.k.layout.format;
    char* target = shared_at(params.config.queries_offset + row * mma_query_pitch(kDim));
    const bool keys_are_16bit = k_format == Type::kF16 || k_format == Type::kBf16;
    Pair pairs[4] = {query.bits.word[0], query.bits.word[1], query.bits.word[2],
                     query.bits.word[3]};
    if (query.type == (is_fp8(k_format) ? Type::kF16 : k_format)) {
      stage_vec8(target, vec8, keys_are_16bit, pairs);
      return 1;
    }

    Vec8 values = query.decoded();
    float* x = values.values;
    if (FK_RARELY(kHasMma<true> && k_format == Type::kBf16)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = pack_bf16(x[2 * i], x[2 * i + 1]);
      stage_vec8(target, vec8, true, pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = pack_bf16_remainder(x[2 * i], x[2 * i + 1], pairs[i]);
      stage_vec8(target + kTermBytes, vec8, true, pairs);
      return 1;
    }

    float top = 0;
#pragma unroll
    for (int i = 0; i < kVec8; ++i) top = fmaxf(top, fabsf(x[i]));
    const int shift = fp16_shift(lanes_max<1, kDim / kVec8>(top));
    const int lowered = vec8 % 4 < 2 ? 0 : high_half_bits(k_format);
#pragma unroll
    for (int i = 0; i < kVec8; ++i) x[i] *= power_of_two(shift - lowered);
    int term = 0;
#pragma unroll 1
    do {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kVec8; ++i) {
        if (i % 2 == 0) pairs[i / 2] = pack_f16(x[i], x[i + 1]);
        const float staged = from_f16(uint16_t(pairs[i / 2] >> (i % 2 * 16)));
        sum += staged;
        x[i] -= staged;
      }
      stage_vec8(target, vec8, keys_are_16bit, pairs);
      const float mean = lanes_sum<1, 4>(sum * power_of_two(lowered - 5));
      const Pair terms = pack_f16(mean, mean - from_f16(to_f16(mean)));
      if (vec8 % 4 == 0) store_as(target + QueryTile<kDim>::mean_offset(vec8 / 4), terms);
      target += kTermBytes;
    } while (FK_RARELY(++term < params.config.query_terms));
    return power_of_two(-shift) * (is_block(k_format) ? 1 / kLevel : 1);
  }

  static FK_DEVICE float output_factor(const AttentionProblem& problem) {
    return power_of_two(headroom_bits(problem.v.layout.format) - kWeightBoost);
  }

  FK_DEVICE MmaEngine(const DecodeParams& params, const DecodeRow* rows)
      : problem_(params.problem),
        config_(params.config),
        rows_(rows + 2 * fragment_column()),
        q_{config_.queries_offset + fragment_row() * mma_query_pitch(kDim) +
           16 * fragment_column()},
        v_offset_(value_lane_offset<kDim>(problem_.v.layout.format, config_.v.pitch)) {}

  template <class Tile>
  FK_DEVICE Scores dot(const Tile& keys) const {
    Scores scores = {};
    int term = 0;
#pragma unroll 1
    do {
      const QueryTile<kDim> q{q_.offset + term * kTermBytes};
      with_own_format(problem_.k.layout.format, [&](auto tag) {
        constexpr Type kFormat = decltype(tag)::value;
        if constexpr (is_block(kFormat)) {
          dot_blocks<kFormat>(scores, keys, q);
        } else if constexpr (is_fp8(kFormat)) {
          dot_fp8<kFormat>(scores, keys.k, q);
        } else if constexpr (kFormat != Type::kF32 && kHasMma<kFormat == Type::kBf16>) {
          dot_16bit<kFormat>(scores, keys.k, q);
        }
      });
    } while (FK_RARELY(++term < config_.query_terms));
    for_each_score([&](int tile, int i) {
      float& score = scores.tile[tile].value[i];
      score = rounded_product(score, rows_[8 * tile + i % 2].scale);
    });
    return scores;
  }

  FK_DEVICE void apply_rules(Scores& scores, TileRef ref) const {
    for_each_rule(scores, ref, [&](float& score, const auto& rules, int key) {
      score = rules.apply(problem_, score, key, ref.needs_mask());
    });
  }

  // The same rules one by one, with no branch on any score, and so in a third of the code.
  FK_DEVICE void cap(Scores& scores) const {
    for_each_rule(scores, {0}, [&](float& score, const auto&, int) {
      score = problem_.softcap * fast_tanh(score * problem_.inverse_softcap);
    });
  }

  FK_DEVICE void add_alibi(Scores& scores, TileRef ref) const {
    for_each_rule(scores, ref, [](float& score, const auto& rules, int key) {
      score -= rules.slope * fabsf(float(rules.position - key));
    });
  }

  // For a mask whose keys are contiguous.
  FK_DEVICE void add_mask(Scores& scores, TileRef ref) const {
    const Mask& mask = problem_.mask;
    const int size = int(mask.key_stride);
    for_each_rule(scores, ref, [&](float& score, const auto& rules, int key) {
      const bool is_covered = rules.mask_row && key < int32_t(mask.keys);
      const char* at = stepped(rules.mask_row, key, size);
      const uint32_t bits = load_if(is_covered && size == 4, at, uint32_t{0}) |
                            load_if(is_covered && size == 2, at, uint16_t{0}) << 16;
      const float bias = mask.type == Type::kF16 ? from_f16(bits >> 16) : __uint_as_float(bits);
      score += load_if(is_covered && size == 1, at, uint8_t{1}) ? bias : -kInfinity;
    });
  }

  FK_DEVICE void hide_unseen(Scores& scores, TileRef ref) const {
    for_each_rule(scores, ref, [](float& score, const auto& rules, int key) {
      const auto [begin, end] = rules.keys;
      score = (key < begin) | (key >= end) ? -kInfinity : score;
    });
  }

  // Turns scores into weights.
  FK_DEVICE void softmax(Scores& scores) {
    bool is_passed = false;
    for_each_score([&](int tile, int i) {
      is_passed |= scores.tile[tile].value[i] - state_[tile][i % 2].reference > kReferenceSlack;
    });
    if (__any_sync(kAllLanes, is_passed)) raise_references(scores);
    for_each_score([&](int tile, int i) {
      float& score = scores.tile[tile].value[i];
      SoftmaxState& state = state_[tile][i % 2];
      score = fast_exp2(fmaf(score - state.reference, kLog2e, kWeightBoost));
      state.sum += score;
    });
  }

  template <class Tile>
  FK_DEVICE void accumulate(const Scores& weights, const Tile& tile) {
    const int v = tile.v + v_offset_;
    with_own_format(problem_.v.layout.format, [&](auto tag) {
      constexpr Type kFormat = decltype(tag)::value;
      if constexpr (kFormat == Type::kBf16 && kHasMma<true>) {
        weigh_16bit<kFormat, kDim>(output_, v, transpose<Term::kBf16>(weights));
        if (!FK_RARELY(problem_.q.layout.format != Type::kBf16)) return;
        weigh_16bit<kFormat, kDim>(output_, v, transpose<Term::kBf16Remainder>(weights));
      } else if constexpr (kFormat == Type::kF16) {
        weigh_16bit<kFormat, kDim>(output_, v, transpose<Term::kF16>(weights));
      } else if constexpr (is_fp8(kFormat)) {
        weigh_fp8<kFormat, kDim>(output_, v, transpose<Term::kF16>(weights));
      } else if constexpr (is_block(kFormat)) {
        weigh_blocks<kFormat, kDim>(output_, tile, v_offset_, transpose<Term::kF16>(weights));
      }
    });
  }

  // Writes a record per row, with the channels back in their own order.
  FK_DEVICE void publish(float* records, int row_count) const {
    constexpr int kRecord = KeySplit::floats_per_record(kDim);
    const Type format = problem_.v.layout.format;
    const int g = fragment_row(), first_row = 2 * fragment_column();
    float* own = records + first_row * kRecord;
    const auto for_each_real_row = [&](auto action) {
      for_each_row([&](int tile, int c) {
        action(tile, c, own + (8 * tile + c) * kRecord, first_row + 8 * tile + c < row_count);
      });
    };
    for_each_real_row([&](int tile, int c, float* record, bool is_real) {
      const SoftmaxState state{
          state_[tile][c].reference,
          lanes_sum<4, kWarpSize>(state_[tile][c].sum) * power_of_two(-kWeightBoost)};
      if (is_real && g == 0) *reinterpret_cast<SoftmaxState*>(record + kDim) = state;
    });
    if (is_block(format)) {
      for_each_real_row([&](int tile, int c, float* record, bool is_real) {
#pragma unroll
        for (int i = 0; i < kDim / 8; i += 4) {
          const int half = i / (kDim / 16), first = i % (kDim / 16);
          const auto sum = [&](int j) { return output_[first + j][tile].value[2 * half + c]; };
          float* target = record + BlockShare<kDim>().channel() + 16 * half + first;
          if (is_real) *reinterpret_cast<float4*>(target) = {sum(0), sum(1), sum(2), sum(3)};
        }
      });
      return;
    }
    const int channels[] = {is_fp8(format) ? 2 * g : g, is_fp8(format) ? 2 * g + 1 : g + 8};
    for_each_real_row([&](int tile, int c, float* record, bool is_real) {
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        if (is_real)
          record[channels[i % 2] + i / 2 * 16] = output_[i / 2][tile].value[i % 2 * 2 + c];
      }
    });
  }

 private:
  // Weights are held at 2^8 times their size, so that small ones survive fp16.
  static constexpr int kWeightBoost = 8;
  static constexpr int kTermBytes = kRows * mma_query_pitch(kDim);

  // Left to find the other formats dead, nvcc would take a quarter longer over the Hopper kernel.
  template <class Action>
  static FK_DEVICE void with_own_format(Type format, Action&& action) {
    if constexpr (kSpecialized == Type::kNone) {
      with_format(format, action);
    } else {
      action(FormatTag<kSpecialized>{});
    }
  }

  template <int kPerTile, class Action>
  static FK_DEVICE void for_each(Action action) {
#pragma unroll
    for (int i = 0; i < kTiles * kPerTile; ++i) action(i / kPerTile, i % kPerTile);
  }
  template <class Action>
  static FK_DEVICE void for_each_row(Action action) {
    for_each<2>(action);
  }
  template <class Action>
  static FK_DEVICE void for_each_score(Action action) {
    for_each<4>(action);
  }

  template <class Action>
  FK_DEVICE void for_each_rule(Scores& scores, TileRef ref, Action action) const {
    for_each_score([&](int tile, int i) {
      action(scores.tile[tile].value[i], rows_[8 * tile + i % 2].rules,
             ref.first_key() + fragment_row() + i / 2 * 8);
    });
  }

  enum class Term { kF16, kBf16, kBf16Remainder };

  template <Term kTerm>
  static FK_DEVICE Weights<kTiles> transpose(const Scores& weights) {
    Weights<kTiles> result;
    for_each<2>([&](int tile, int half) {
      const float a = weights.tile[tile].value[2 * half],
                  b = weights.tile[tile].value[2 * half + 1];
      Pair pair = kTerm == Term::kF16 ? pack_f16(a, b) : pack_bf16(a, b);
      if constexpr (kTerm == Term::kBf16Remainder) pair = pack_bf16_remainder(a, b, pair);
      result.pair[tile][half] = transposed(pair);
    });
    return result;
  }

  // A row's reference depends on its own scores alone, so its bits do not depend on its tile-mates.
  FK_DEVICE void raise_references(const Scores& scores) {
    for_each_row([&](int tile, int c) {
      SoftmaxState& state = state_[tile][c];
      const float* score = scores.tile[tile].value;
      const float top = lanes_max<4, kWarpSize>(fmaxf(score[c], score[c + 2]));
      const float reference = top - state.reference > kReferenceSlack ? top : state.reference;
      const float shrink = fast_exp(state.reference - reference);
      state = {reference, state.sum * shrink};
#pragma unroll
      for (auto& sums : output_) {
        sums[tile].value[c] *= shrink;
        sums[tile].value[c + 2] *= shrink;
      }
    });
  }

  const AttentionProblem& problem_;
  const DecodeConfig& config_;
  const DecodeRow* rows_;  // from this lane's first
  // Worked out once, for the formats in use; the compiler would hold every format's in registers.
  const QueryTile<kDim> q_;
  const int v_offset_;
  SoftmaxState state_[kTiles][2];  // each lane sums only its own keys until the end
  OutputTiles<kDim, kTiles> output_ = {};
};

}  // namespace fatattn::kernels
