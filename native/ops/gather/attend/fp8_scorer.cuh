// The warpgroup that scores each tile, and does the softmax. A lane has keys g and g + 8 of its
// warp's sixteen, and sixteen of the rows.
//
// A key's own scale goes to its scores and its weights in fp32, and the ratios to its channels.
//
// References are in doublings, and keep the greatest weight near 2^kBoost. Most tiles need no
// maximum: only if a weight passes fp16's range, or keys are hidden, are the references raised.
#pragma once

#include "ops/gather/attend/fp8_stages.cuh"

namespace fatattn::kernels::gather {

template <Type kFormat, bool kHasRope>
class Fp8Scorer {
 public:
  FK_DEVICE explicit Fp8Scorer(const GatherParams& params) : params_(params) {}

  FK_DEVICE void attend(const GatherPart& part) {
    const GatherProblem& problem = params_.problem;
    stage_queries(part);
    const int tiles = tiles_of(part, kKeys),
              plain_tiles = uniform((problem.end_for(part, 0) - part.begin) / kKeys);
    float sums[kColumns] = {};
    PipelineState before;
#pragma unroll 1
    for (int index = 0; index < tiles; ++index) {
      header().full[place_.stage].wait(place_.phase);
      Dots dots;
      float key_scales[2];
      dot(dots, key_scales, [&] {
        if (index > 0) header().weighed[before.stage].arrive();
      });
      weigh(dots, key_scales, index > 0 && index < plain_tiles, part.begin + index * kKeys, sums);
      if (index == tiles - 1) aim(part, sums);
      fence_async_access();
      before = place_;
      place_.advance(kStages);
      ++tile_;
    }
    header().weighed[before.stage].arrive();
  }

 private:
  using Memory = Fp8Memory<kFormat>;
  using Dots = Accumulator[kRows / 8];
  static constexpr int kColumns = kRows / 4, kPairs = kRows / 16;
  static constexpr int kSets = kFormat == Type::kDsV4 ? 2 : 1;
  static constexpr int kBoost = 7, kBarrier = 1;

  static FK_DEVICE void sync() { sync_at(kBarrier, kWarpgroupThreads); }
  FK_DEVICE int own_key(int half) const { return kWarpKeys * warp_ + fragment_row() + 8 * half; }

  // They take the sign of the scale, so that every slope is positive.
  FK_DEVICE void stage_queries(const GatherPart& part) const {
    using Row = QueryRow<kFormat, true>;
    const GatherProblem& problem = params_.problem;
    const float scale = problem.scale * problem.k_scale.at(0) * kLog2e;
    constexpr int kAtOnce = kWarpgroupThreads / Row::kLanes;
    Row next(problem, part, uint32_t(fresh_thread_id()) / Row::kLanes);
    sync();
#pragma unroll 1
    for (int first = 0; first < kRows; first += kAtOnce) {
      const uint32_t thread = fresh_thread_id();
      const int row = first + thread / Row::kLanes;
      const Row query = next;
      if (first + kAtOnce < kRows) next = Row(problem, part, row + kAtOnce);
      const int shift = fk::min(query.shift(), 30);  // so that no bf16 product overflows
      query.template convert<true>(scale == 0 ? 0 : copysignf(power_of_two(shift), scale),
                                   [&](int step, const Words<32>& words) {
                                     if (32 * kRows * step >= fp8_query_bytes(kFormat)) return;
#pragma unroll
                                     for (int half = 0; half < 2; ++half) {
                                       const uint32_t* word = words.word + 4 * half;
                                       store_as(
                                           Memory::queries().at(row, step % 4 * 2 + half, step / 4),
                                           uint4{word[0], word[1], word[2], word[3]});
                                     }
                                   });
      if (thread % Row::kLanes == 0) {
        header().slopes[row] = scale == 0 ? 1 : fabsf(scale) * power_of_two(-shift);
        header().references[row] = kLowestFloat;
        header().ends[row] = problem.end_for(part, row);
      }
    }
    fence_async_access();
    sync();
  }

  // Two steps at a time, while those before them run. The tile before is handed over late, so
  // that its sums fill the time of this one's softmax.
  template <class HandOver>
  FK_DEVICE void dot(Dots& dots, float (&key_scales)[2], HandOver hand_over) const {
    const Fp8Tile<kFormat> tile = Memory::tile(place_);
    const KeyNote* const all = header().notes[place_.stage].keys;
    const KeyNote notes[] = {all[own_key(0)], all[own_key(1)]};
#pragma unroll
    for (int half = 0; half < 2; ++half)
      key_scales[half] = is_packed(kFormat) ? notes[half].scale() : 1;
    // A turn is 32 channels, which are one sector of e4m3 or two of bf16.
    constexpr int kTurns = (kLatentDim + kHasRope * kRopeDim) / 32;
    const char* const own = tile.matrix_row(kWarpKeys * warp_, 0);
    const auto load = [own](int turn, Matrices(&raw)[2]) {
      const bool is_narrow = is_e4m3_step(kFormat, 2 * turn);
      const int start = turn < kLatentDim / 32 ? turn / 2 * 64 : head_bytes(kFormat);
      raw[0] = load_matrices(own + start + turn % 2 * (is_narrow ? 32 : 64));
      if (!is_narrow) raw[1] = load_matrices(own + start + turn % 2 * 64 + 32);
    };
    Matrices raw[kTurns][2];
    load(0, raw[0]);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn + 1 < kTurns) load(turn + 1, raw[turn + 1]);
      const bool is_narrow = is_e4m3_step(kFormat, 2 * turn);
      Matrices keys[2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        Pair& pair = keys[i / 4].pair[i % 4];
        const uint32_t word = raw[turn][0].pair[i / 4 * 2 + i % 2];
        pair = !is_narrow  ? raw[turn][i / 4].pair[i % 4]
               : i % 4 < 2 ? unpack_fp8<Type::kE4m3, 0, 1>(word)
                           : unpack_fp8<Type::kE4m3, 2, 3>(word);
        if constexpr (is_packed(kFormat)) {
          pair = is_narrow
                     ? f16_mul(pair, notes[i % 2].ratio(32 * turn / packed_format(kFormat).group))
                     : bf16_mul(pair, notes[i % 2].bf16_inverse());
        }
      }
      begin_products();
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const Descriptor queries = Descriptor::over_channels(Memory::queries(), 2 * turn + step);
        if (turn == 0 && step == 0) {
          wgmma<false, false, false>(dots, keys[step], queries);
        } else if (is_narrow) {
          wgmma<false, true, false>(dots, keys[step], queries);
        } else {
          wgmma<true, true, false>(dots, keys[step], queries);
        }
      }
      commit_products();
      if (turn == kLatentDim / 32 - 1) hand_over();
      if (turn + 1 < kTurns) wait_for_products<2>();
    }
    wait_for_products<0>(dots);
  }

  // For those that the adders last read two tiles ago.
  FK_DEVICE void wait_for_weights() const {
    PipelineState later = place_;
    later.advance(kStages, kStages - 2);
    header().empty[later.stage].wait(later.phase ^ 1);
  }

  // Stores the weights, and gives the greatest. `exponents(pair, x)` gives those of two
  // accumulators.
  template <class Exponents>
  FK_DEVICE Pair exponentiate(Exponents exponents, const float (&key_scales)[2],
                              float (&added)[kColumns]) const {
    Pair greatest = 0;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      float x[8];
      Matrices weights[kSets];
      exponents(pair, x);
#pragma unroll
      for (float& each : x) each = fast_exp2(each);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = key_scales[i % 2];
        weights[0].pair[i] = pack_f16(x[2 * i] * scale, x[2 * i + 1] * scale);
        if constexpr (kSets == 2) weights[1].pair[i] = pack_bf16(x[2 * i], x[2 * i + 1]);
        greatest = f16_max(greatest, weights[0].pair[i]);
        added[4 * pair + i] = x[i / 2 * 4 + i % 2] + x[i / 2 * 4 + i % 2 + 2];
      }
#pragma unroll
      for (int set = 0; set < kSets; ++set)
        Memory::weights(tile_, set).store(warp_, pair, weights[set]);
    }
    return greatest;
  }

  FK_DEVICE void weigh(Dots& dots, const float (&key_scales)[2], bool may_be_plain, int first_key,
                       float (&sums)[kColumns]) const {
    TileNotes& notes = header().notes[place_.stage];
    const auto scaled = [&](int pair, int i) {
      return dots[2 * pair + i / 4].value[i % 4] * key_scales[i / 2 % 2];
    };
    wait_for_weights();
    float added[kColumns];
    bool is_safe = false;
    if (!FK_RARELY(!may_be_plain)) {
      const auto exponents = [&](int pair, float (&x)[8]) {
        const auto slopes = header().slopes.of_pair(pair),
                   references = header().references.of_pair(pair);
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] = fmaf(scaled(pair, i), slopes[i], -references[i]);
      };
      const Pair greatest = exponentiate(exponents, key_scales, added);
      const bool overflows = (greatest + 0x04000400) & 0x80008000;
      is_safe = !uniform(
          any_at(kBarrier, kWarpgroupThreads, overflows || notes.real[warp_] != 0x55555555));
    }
    if (FK_RARELY(!is_safe)) {
      const uint32_t real = notes.real[warp_] >> fresh_lane_id() / 4 * 2;
      const int key = first_key + kWarpKeys * warp_ + fresh_lane_id() / 4;
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const auto slopes = header().slopes.of_pair(pair);
        const auto ends = header().ends.of_pair(pair);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const bool is_seen = (real >> i / 2 % 2 * 16 & 1) && key + i / 2 % 2 * 8 < ends[i];
          dots[2 * pair + i / 4].value[i % 4] =
              is_seen ? rounded_product(scaled(pair, i), slopes[i]) : -kInfinity;
        }
      }
      raise_references(dots, key_scales);
      const auto exponents = [&](int pair, float (&x)[8]) {
        const auto references = header().references.of_pair(pair),
                   shrinks = notes.shrinks.of_pair(pair);
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] = dots[2 * pair + i / 4].value[i % 4] - references[i];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[4 * pair + i] *= shrinks.values[i];
      };
      exponentiate(exponents, key_scales, added);
    }
#pragma unroll
    for (int i = 0; i < kColumns; ++i) sums[i] += added[i];
    if (threadIdx.x == 0) notes.has_shrunk = !is_safe;
  }

  // Of each column over the warp's keys, into the warp's own `tops`.
  template <class Join>
  FK_DEVICE void join_keys(float (&values)[kColumns], Join join) const {
    const uint32_t lane = fresh_lane_id();
#pragma unroll
    for (int half = kColumns / 2; half >= 2; half /= 2) {
      const bool is_upper = lane & 2 * half;
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        if (i >= half) continue;
        const float lower = values[i], upper = values[i + half];
        values[i] = join(is_upper ? upper : lower,
                         __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, 2 * half));
      }
    }
    const uint32_t row = 2 * lane;
    header().tops[warp_][row] = values[0];
    header().tops[warp_][row + 1] = values[1];
    sync();
  }

  FK_DEVICE void raise_references(const Dots& scores, const float (&key_scales)[2]) const {
    const auto doublings = [&](int half) {
      return float((__float_as_int(key_scales[half]) >> 23) - 127 - kBoost);
    };
    float tops[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      tops[i] = fmaxf(scores[i / 2].value[i % 2] + doublings(0),
                      scores[i / 2].value[i % 2 + 2] + doublings(1));
    join_keys(tops, [](float a, float b) { return fmaxf(a, b); });
    if (const uint32_t index = fresh_thread_id(); index < kRows) {
      float& reference = header().references.values[index];
      float top = reference;
#pragma unroll
      for (const auto& of_warp : header().tops) top = fmaxf(top, of_warp.values[index]);
      header().notes[place_.stage].shrinks.values[index] = fast_exp2(reference - top);
      reference = top;
    }
    sync();
  }

  FK_DEVICE void aim(const GatherPart& part, float (&sums)[kColumns]) const {
    const GatherProblem& problem = params_.problem;
    join_keys(sums, [](float a, float b) { return a + b; });
    const int row = fresh_thread_id();
    if (row >= kRows) return;
    SoftmaxState state{header().references[row] / kLog2e, 0};
#pragma unroll
    for (auto& of_warp : header().tops) state.sum += of_warp[row];
    Aim aim{nullptr, problem.k_scale.at(0)};
    if (row < part.rows && part.parts > 1) {
      float* record = own_record(params_, part, row);
      *reinterpret_cast<SoftmaxState*>(record + kLatentDim) = state;
      aim.first = reinterpret_cast<char*>(record);
    } else if (row < part.rows) {
      const RowTarget target = problem.target(part, row);
      const RowTarget::Finish finish = target.finish(state);
      if (problem.lse.data) store_as(target.lse, finish.lse);
      if (FK_RARELY(problem.has_statistics)) problem.write_statistics(part, row, state);
      aim = {target.out, aim.factor * finish.factor};
    }
    header().notes[place_.stage].aims[row] = aim;
  }

  const GatherParams& params_;
  const uint32_t warp_ = warp_id();
  PipelineState place_;
  uint32_t tile_ = 0;
};

}  // namespace fatattn::kernels::gather
