// A preparing warp: takes every n-th chunk, 64 channels at a time, and turns its inputs into
// results.
//
// Lane 4g + t holds tokens g and g + 8, and of each the vec8s t and t + 4. A sum over channels may
// take them in any order, so those registers are matrix operands as they are.
#pragma once

#include "ops/kda/chunked/gates.cuh"
#include "ops/kda/chunked/inverse.cuh"
#include "ops/kda/chunked/loader.cuh"

namespace fatattn::kernels::kda {

// In fp16 steps. The first only keeps infinities out of the sums.
constexpr float kLowestLogDecay = -250 * kStepsPerHalving;
// Between two tokens of one chunk, a token's decay counts as at most this: e^-10, a tenth of what
// tf32 rounds away. Fifteen of them, centred, fit fp32's exponent. The state's decay is not capped.
constexpr float kLowestPairLogDecay = -14.4f * kStepsPerHalving;

// The sum of squares in diag(w) L past which keys count as parallel. Random keys give 0.3 to 2.
constexpr float kParallelKeys = 2.5f;

// A rounded key writes beside the true one, where no later update may ever correct it, so such
// errors add up for as long as the state remembers. They are too small to matter if every channel
// halves this often in each eight tokens.
constexpr float kForgettingHalvings = 8;

struct Slab {
  Words<16> at[2][2];  // by token, then vec8

  static FK_DEVICE int offset(int i) {
    return (tile_offset(fragment_row(), fragment_column()) ^ i % 2 * 64) + i / 2 * 1024;
  }
  FK_DEVICE void load(const char* tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i / 2][i % 2] = load_as<Words<16>>(tile + offset(i));
  }
  FK_DEVICE void store(char* tile) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) store_as(tile + offset(i), at[i / 2][i % 2]);
  }
  // Two of each vec8's four.
  FK_DEVICE void store_words(char* tile, int first) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& words = at[i / 2][i % 2].word;
      store_as(tile + offset(i) + 4 * first, Words<8>{{words[first], words[first + 1]}});
    }
  }

  FK_DEVICE Matrices rows(int vec8, int word) const {
    const auto &top = at[0][vec8].word, &bottom = at[1][vec8].word;
    return {{top[word], bottom[word], top[word + 1], bottom[word + 1]}};
  }
};

template <int kDim, bool kIsBf16, GateForm kForm>
class Preparer {
 public:
  FK_DEVICE Preparer(const KdaParams& params, const Work& work)
      : problem_(params.problem),
        config_(params.config),
        work_(work),
        loader_(params, work),
        gates_(params.problem, work.head),
        up_to_(token_weights([](int i, int j) { return float(j <= i); })),
        after_(token_weights([](int i, int j) { return float(j > i); })),
        from_middle_(
            token_weights([](int i, int j) { return (j <= i) - (j < 8) - 0.5f * (j == 8); })) {}

  FK_DEVICE void run(int warp) {
    const int chunks = work_.chunks(), warps = config_.preparing_warps;
    if (warp >= chunks) return;
    PipelineState place{warp};
    loader_.fetch(warp, stage_at<kDim>(config_, place.stage));
    for (int chunk = warp; chunk < chunks; chunk += warps) {
      const int tokens = work_.segment.tokens - chunk * kChunkTokens, index = place.stage;
      Stage<kDim>& stage = stage_at<kDim>(config_, index);
      const auto scalars = loader_.wait();
      const PendingFloat betas = loader_.fetch_betas(chunk);
      place.advance(config_.stages, warps);
      const auto each_half = [&](auto prepare) {
#pragma unroll 1
        for (int half = 0; half < kHalves; ++half) {
          // Any earlier, and the pipeline would have to be longer.
          if (half == kHalves - 1 && chunk + warps < chunks) {
            header().empty[place.stage].wait(place.phase ^ 1);
            loader_.fetch(chunk + warps, stage_at<kDim>(config_, place.stage));
          }
          prepare(half);
        }
      };
      sums_ = {};
      if constexpr (kIsScalar) {
        const LogDecays decays = usable(gates_.of_scalars(scalars.gates), tokens);
        const Factors since_start = powers(exponents(up_to_, decays, 0));
        const Accumulator sums = by_channel(decays);
        if (!kIsBf16 && is_remembered(sums)) sums_.corrections = Corrections::kAllKeys;
        each_half([&](int half) {
          scale_rows(since_start, half, stage);
          store_whole_decay(sums, half, stage);
        });
        decay_pairs(decays);
        store_update_decays(powers(exponents(after_, decays, 0)), stage);
      } else {
        each_half([&](int half) { prepare_channels(half, tokens, stage); });
        if (!kIsBounded) store_update_decays({{{1, 1}, {1, 1}, {1, 1}, {1, 1}}}, stage);
      }
      finish(tokens, betas, stage);
      header().full[index].arrive();
    }
  }

 private:
  static constexpr int kHalves = kDim / 64;  // or quarters
  static constexpr bool kIsBounded = kForm == GateForm::kBounded;
  static constexpr bool kIsScalar = kForm == GateForm::kPerHead;

  struct Sums {
    Accumulator keys[2], queries[2];  // L and A, by columns 0-7 and 8-15
    float key_squares[2], query_squares[2];
    // A's diagonal, from the inputs as given. Under strong decay it is nearly the whole output, and
    // where it cancels, rounded factors would leave too large an error.
    float diagonal[2];
    int corrections;
  };

  struct Given {
    Slab keys, queries;

    FK_DEVICE Given(const Stage<kDim>& stage, int half) {
      keys.load(stage.reading_keys[half]);
      queries.load(stage.queries[half]);
    }
  };

  // For a word's two channels, in both tokens of both vec8s.
  struct Factors {
    float2 at[4];
  };

  static FK_DEVICE Factors exponents(const Matrices& weights, const LogDecays& decays, int word,
                                     float bias = 0) {
    Accumulator sums[2] = {{{bias, bias, bias, bias}}, {{bias, bias, bias, bias}}};
    mma<false>(sums[0], weights, decays.early[2 * word], decays.late[2 * word]);
    mma<false>(sums[1], weights, decays.early[2 * word + 1], decays.late[2 * word + 1]);
    Factors result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result.at[i] = {sums[0].value[i], sums[1].value[i]};
    return result;
  }

  static FK_DEVICE Factors powers(Factors of, float sign = 1) {
#pragma unroll
    for (float2& pair : of.at) pair = {fast_exp2(sign * pair.x), fast_exp2(sign * pair.y)};
    return of;
  }

  static FK_DEVICE Pair scaled(float2 values, float2 factors) {
    return pack_bf16(values.x * factors.x, values.y * factors.y);
  }

  static FK_DEVICE Pair remainder(float2 values, float2 factors, Pair rounded) {
    return pack_bf16_remainder(values.x * factors.x, values.y * factors.y, rounded);
  }

  static FK_DEVICE LogDecays usable(LogDecays decays, int tokens) {
    if (FK_RARELY(tokens < kChunkTokens)) decays.keep_first(tokens);
    return kIsBounded ? decays : at_least(decays, kLowestLogDecay);
  }

  static FK_DEVICE LogDecays at_least(const LogDecays& decays, float lowest) {
    LogDecays result;
#pragma unroll
    for (int i = 0; i < kVec8; ++i) {
      result.early[i] = f16_max(decays.early[i], pack_f16(lowest, lowest));
      result.late[i] = f16_max(decays.late[i], pack_f16(lowest, lowest));
    }
    return result;
  }

  static FK_DEVICE bool is_remembered(const Accumulator& halves) {
    const auto& sums = halves.value;
    return __any_sync(
        kAllLanes, fmaxf(fmaxf(sums[0], sums[1]), fmaxf(sums[2], sums[3])) > -kForgettingHalvings);
  }

  FK_DEVICE void prepare_channels(int half, int tokens, Stage<kDim>& stage) {
    const LogDecays decays = usable(
        gates_.of_tile(stage.writing_keys[half], stage.spare_tile(config_, half), half), tokens);
    Given given(stage, half);
    const Accumulator halves = by_channel(decays);
    __syncwarp();  // the gates' tile is about to be written
    store_whole_decay(halves, half, stage);
    if (is_remembered(halves)) {
      decay_rows<true>(given, decays, half, stage);
      sums_.corrections |= Corrections::kKeys << half;
    } else {
      decay_rows<false>(given, decays, half, stage);
    }
  }

  template <bool kKeepsRemainders>
  FK_DEVICE void decay_rows(Given& given, const LogDecays& decays, int half, Stage<kDim>& stage) {
    const LogDecays capped = kIsBounded ? decays : at_least(decays, kLowestPairLogDecay);
    Slab later_keys, later_queries, earlier_keys;  // the factors of L and A
    Slab reading_keys, queries, writing_keys;      // what meets the state, if that differs
    Slab earlier_remainders, writing_remainders;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const Factors pairwise = kIsBounded ? exponents(up_to_, decays, word, kBoundedBias)
                                          : exponents(from_middle_, capped, word);
      const Factors falling = powers(pairwise), rising = powers(pairwise, -1);
      Factors since_start, until_end;
      if constexpr (!kIsBounded) {
        since_start = powers(exponents(up_to_, decays, word));
        until_end = powers(exponents(after_, decays, word));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto in = [&](Slab& slab) -> Pair& { return slab.at[i / 2][i % 2].word[word]; };
        const float2 k = unpack<kIsBf16>(in(given.keys)), q = unpack<kIsBf16>(in(given.queries));
        add_squares(sums_.key_squares[i / 2], k);
        add_squares(sums_.query_squares[i / 2], q);
        sums_.diagonal[i / 2] = fmaf(q.x, k.x, fmaf(q.y, k.y, sums_.diagonal[i / 2]));
        in(later_keys) = scaled(k, falling.at[i]);
        in(later_queries) = scaled(q, falling.at[i]);
        in(earlier_keys) = scaled(k, rising.at[i]);
        in(earlier_remainders) = remainder(k, rising.at[i], in(earlier_keys));
        if constexpr (!kIsBounded) {
          in(reading_keys) = scaled(k, since_start.at[i]);
          in(queries) = scaled(q, since_start.at[i]);
          in(writing_keys) = scaled(k, until_end.at[i]);
          in(writing_remainders) = remainder(k, until_end.at[i], in(writing_keys));
        }
      }
      if (word % 2 == 0) continue;
      add_pairs<true>(sums_.keys, later_keys, earlier_keys, word - 1);
      add_pairs<true>(sums_.queries, later_queries, earlier_keys, word - 1);
      if (kKeepsRemainders)
        add_pairs<true>(sums_.queries, later_queries, earlier_remainders, word - 1);
      if (kIsBounded) continue;
      // At once, or they would fill the registers.
      reading_keys.store_words(stage.reading_keys[half], word - 1);
      queries.store_words(stage.queries[half], word - 1);
      writing_keys.store_words(stage.writing_keys[half], word - 1);
      if (kKeepsRemainders)
        writing_remainders.store_words(stage.spare_tile(config_, half), word - 1);
    }
    if (!kIsBounded) return;
    later_keys.store(stage.reading_keys[half]);
    later_queries.store(stage.queries[half]);
    earlier_keys.store(stage.writing_keys[half]);
    if (kKeepsRemainders) earlier_remainders.store(stage.spare_tile(config_, half));
  }

  // With one gate for all channels, L and A come from the inputs as given and decay afterwards, and
  // the updates decay in place of the keys that they are written with.
  FK_DEVICE void scale_rows(const Factors& since_start, int half, Stage<kDim>& stage) {
    Given given(stage, half);
    Slab reading_keys, queries, writing_keys, remainders;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto in = [&](Slab& slab) -> Pair& { return slab.at[i / 2][i % 2].word[word]; };
        const float2 k = unpack<kIsBf16>(in(given.keys)), q = unpack<kIsBf16>(in(given.queries));
        add_squares(sums_.query_squares[i / 2], q);
        in(reading_keys) = scaled(k, since_start.at[i]);
        in(queries) = scaled(q, since_start.at[i]);
        in(writing_keys) = kIsBf16 ? in(given.keys) : scaled(k, {1, 1});
        in(remainders) = remainder(k, {1, 1}, in(writing_keys));
      }
      if (word % 2 == 0) continue;
      add_pairs<kIsBf16>(sums_.keys, given.keys, given.keys, word - 1);
      add_pairs<kIsBf16>(sums_.queries, given.queries, given.keys, word - 1);
    }
    reading_keys.store(stage.reading_keys[half]);
    queries.store(stage.queries[half]);
    writing_keys.store(stage.writing_keys[half]);
    if (!kIsBf16) remainders.store(stage.spare_tile(config_, half));
  }

  FK_DEVICE void decay_pairs(const LogDecays& decays) {
    const auto diagonal = [](const Accumulator(&sums)[2], int half) {
      const Block on = only(half ? lower_block(sums[1]) : upper_block(sums[0]),
                            [](int i, int j) { return i == j; });
      return on.x + on.y;
    };
    // Column j of the operand keeps the tokens after j.
    const auto later = [](Pair pair) {
      const int ahead = 2 * fragment_column() - fragment_row();
      return pair & (ahead > 0 ? ~0u : ahead == 0 ? 0xffff0000u : 0);
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums_.key_squares[half] = diagonal(sums_.keys, half);
      sums_.diagonal[half] = diagonal(sums_.queries, half);
      Accumulator between{};
      mma<false>(between, up_to_, half ? 0 : later(decays.early[0]),
                 half ? later(decays.late[0]) : decays.late[0]);
#pragma unroll
      for (int i = 2 * half; i < 4; ++i) {
        const float factor = fast_exp2(between.value[i]);
        sums_.keys[half].value[i] *= factor;
        sums_.queries[half].value[i] *= factor;
      }
    }
  }

  static FK_DEVICE void store_update_decays(const Factors& until_end, Stage<kDim>& stage) {
    if (fragment_column() != 0) return;
    (&stage.update_decays->x)[token_place(0)] = until_end.at[0].x;
    (&stage.update_decays->x)[token_place(1)] = until_end.at[2].x;
  }

  // Of row_token(i), among the values that a recurring lane reads at once.
  static FK_DEVICE int token_place(int i) {
    const int row = fresh_lane_id() / 4;
    return row / 2 * 4 + 2 * i + row % 2;
  }

  static FK_DEVICE void add_squares(float& sum, float2 x) {
    sum = fmaf(x.x, x.x, fmaf(x.y, x.y, sum));
  }

  template <bool kOfBf16>
  static FK_DEVICE void add_pairs(Accumulator (&sums)[2], const Slab& later, const Slab& earlier,
                                  int word) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& columns = earlier.at[i % 2][i / 2].word;
      mma<kOfBf16>(sums[i % 2], later.rows(i / 2, word), columns[word], columns[word + 1]);
    }
  }

  // Two B operands side by side are an A operand, with a channel in each half of k. Each product
  // adds those halves into two columns of its own, so lane t is left with channels 2t and 2t+1:
  // their sums over tokens 0-7, and then over 8-15.
  static FK_DEVICE Accumulator by_channel(const LogDecays& decays) {
    constexpr Pair kWeights = 0x1c001c00;  // 1 / kStepsPerHalving, twice
    const int row = kIsBounded ? fragment_row() : fresh_lane_id() / 4;
    Accumulator sums{};
#pragma unroll
    for (int i = 0; i < kVec8; i += 2) {
      mma<false>(sums, {{decays.early[i], decays.late[i], decays.early[i + 1], decays.late[i + 1]}},
                 row == i ? kWeights : 0, row == i + 1 ? kWeights : 0);
    }
    return sums;
  }

  static FK_DEVICE void store_whole_decay(const Accumulator& sums, int half, Stage<kDim>& stage) {
    auto* pairs = reinterpret_cast<float2*>(&stage.decay[4 * half + gate_vec8() / 2]);
    pairs[2 * fragment_column() + gate_vec8() % 2] = {fast_exp2(sums.value[0] + sums.value[2]),
                                                      fast_exp2(sums.value[1] + sums.value[3])};
  }

  FK_DEVICE void finish(int tokens, const PendingFloat& betas, Stage<kDim>& stage) const {
    float strength[2];  // w, scaled for tf32
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto squares = [&](float own) {
        const float sum = lanes_sum<1, 4>(own);
        return problem_.normalizes ? sum + kNormEpsilon : 1;
      };
      const float key_squares = squares(sums_.key_squares[i]);
      const float key_factor = fast_rsqrt(key_squares);
      const float given =
          __shfl_sync(kAllLanes, betas.value(problem_.beta.layout.format), row_token(i));
      const float beta = problem_.has_beta_logits ? fast_reciprocal(1 + fast_exp(-given)) : given;
      strength[i] = row_token(i) < tokens ? beta * key_factor * key_factor * kTf32Unbias : 0;
      const int place = token_place(i);
      const float out_scale = problem_.scale * fast_rsqrt(squares(sums_.query_squares[i]));
      if (fragment_column() == 0) {
        (&stage.key_norms->x)[place] = key_squares * key_factor;
        (&stage.out_scales->x)[place] = out_scale;
      }
    }

    const Triangle lower{upper_block(sums_.keys[0]) * strength[0],
                         lower_block(sums_.keys[0]) * strength[1],
                         lower_block(sums_.keys[1]) * strength[1]};
    const Triangle inverse = TriangleInverse(lower).plain;
    // The second kTf32Unbias that this brings is for what T multiplies.
    const auto by_columns = [&](Block block, int i) {
      return Block{block.x * __shfl_sync(kAllLanes, strength[i], 8 * fragment_column()),
                   block.y * __shfl_sync(kAllLanes, strength[i], 8 * fragment_column() + 4)};
    };
    const auto causal = [&](Block block, int half) {
      const float own = lanes_sum<1, 4>(sums_.diagonal[half]);
      const Block below = only(block, [](int i, int j) { return j < i; });
      const Block on = only({own, own}, [](int i, int j) { return j == i; });
      return Block{below.x + on.x, below.y + on.y};
    };
    const int lane = fresh_lane_id();
    const auto put = [&](int index, Block a, Block b) {
      stage.triangles[index][lane] = {a.x, a.y, b.x, b.y};
    };
    put(0, by_columns(inverse.top, 0), by_columns(inverse.corner, 0));
    put(1, by_columns(inverse.bottom, 1), causal(upper_block(sums_.queries[0]), 0) * kTf32Unbias);
    put(2, lower_block(sums_.queries[0]) * kTf32Unbias,
        causal(lower_block(sums_.queries[1]), 1) * kTf32Unbias);

    // The corner has 64 of the 120 pairs, and stands for them all.
    float squares = 0;
    add_squares(squares, lower.corner);
    const int total = __reduce_add_sync(kAllLanes, int(fminf(squares, 8) * 1024));
    const bool has_parallel_keys = total > int(kParallelKeys * 1024 * 64 / 120);
    if (lane == 0)
      stage.corrections = sums_.corrections | has_parallel_keys * Corrections::kUpdates;
  }

  const KdaProblem& problem_;
  const KdaConfig& config_;
  const Work& work_;
  ChunkLoader<kDim, kForm> loader_;
  const GateActivation<kIsBf16, kForm> gates_;
  const Matrices up_to_, after_, from_middle_;
  Sums sums_;
};

}  // namespace fatattn::kernels::kda
