// Sixteen rows of an item in one warp: the rules of their scores, their softmax and their output.
#pragma once

#include "ops/attention/common/epilogue.cuh"
#include "ops/attention/common/fold.cuh"
#include "ops/attention/common/parking.cuh"
#include "ops/attention/common/softmax.cuh"
#include "ops/attention/prefill/tile_iterator.cuh"

namespace fatattn::kernels::prefill {

// The tiles in which some rows see every key, with scores that are only capped and scaled.
class PlainTiles {
 public:
  FK_DEVICE PlainTiles(const PrefillParams& params, const PrefillWork& work, int first_row,
                       int rows) {
    const auto& [problem, split, config] = params;
    const auto keys_of = [&](int row) {
      const int32_t query = work.row(params.config, row).query;
      return params.problem.visible(work.request, query, query);
    };
    first_ = uniform(config.tile_keys.ceil_quotient(keys_of(first_row + rows - 1).begin));
    // The tile that is walked first is left out, since it must set the reference.
    end_ = uniform(
        problem.slopes.is_array()
            ? 0
            : fk::min(config.tile_keys.quotient(keys_of(first_row).end), work.end_tile - 1));
  }

  FK_DEVICE bool contain(Step step) const {
    return step.tile >= first_ && step.tile < end_ && !step.is_masked;
  }
  FK_DEVICE int first() const { return first_; }
  FK_DEVICE int end() const { return end_; }

 private:
  int first_, end_;
};

// When an item's sums are parked. Its tiles come last first, and a mask may skip any of them.
template <int kKeys, bool kIsBf16>
class ParkingSchedule {
 public:
  FK_DEVICE explicit ParkingSchedule(const PrefillWork& work)
      : edge_(uniform(work.end_tile - work.first_tile > kRun ? edge_below(work.end_tile - 1)
                                                             : INT32_MIN)) {}

  FK_DEVICE bool is_due(Step next) const { return next.tile < edge_; }

  FK_DEVICE int edge() const { return edge_; }

  // After the last tile the sums come back.
  FK_DEVICE ParkingTurn take_turn(const PrefillWork& work, Step next) {
    const bool has_parked = edge_ != edge_below(uniform(work.end_tile) - 1);
    edge_ = fk::max(edge_below(next.tile), uniform(work.first_tile));
    return {has_parked, next.exists};
  }

 private:
  static constexpr int kRun = tiles_per_run(kKeys, kIsBf16);

  static FK_DEVICE int edge_below(int tile) { return tile / kRun * kRun; }

  int edge_;
};

template <int kKeys, int kValueDim, bool kIsBf16>
struct RowTile {
  using Softmax = TileSoftmax<kKeys, kIsBf16>;
  using Scores = typename Softmax::Scores;
  using Weights = typename Softmax::Weights;

  Softmax softmax;
  Accumulator output[kValueDim / 8] = {};

  // `factors` undo what converting did to each of these rows' queries. They are then for `cap`.
  template <bool kMayCap = true, bool kMayConvert = true>
  FK_DEVICE void start(const PrefillParams& params, const PrefillWork& work, float* factors) {
    const auto& [problem, split, config] = params;
    const bool is_capped = kMayCap && problem.softcap != 0;
    const float scale =
        problem.scale * problem.k_scale.at(work.kv_head) * power_of_two(config.k.headroom_bits);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float& factor = factors[fragment_row() + 8 * row];
      const float own = !kMayConvert || config.copies_queries ? scale : scale * factor;
      softmax.set_scale(row, is_capped ? problem.softcap : own);
      if (FK_RARELY(is_capped)) {
        __syncwarp();
        if (fragment_column() == 0) factor = own * problem.inverse_softcap;
        __syncwarp();
      }
    }
  }

  // Every tile's dot products go through this first. The cap itself is then the softmax's scale.
  static FK_DEVICE void cap(const AttentionProblem& problem, const float* factors, Scores& dots) {
    if (!FK_RARELY(problem.softcap != 0)) return;
    const float* own = factors + fresh_lane_id() / 4;
    const float factor[] = {own[0], own[8]};
    for_each(dots, [&](float& dot, int row, int) { dot = fast_tanh(dot * factor[row]); });
  }

  // For any tile, under every rule.
  FK_DEVICE void weigh(const PrefillParams& params, const PrefillWork& work, int first_row,
                       Step step, Scores& scores, Weights& weights) {
    const AttentionProblem& problem = params.problem;
    const int first_key = step.tile * kKeys;
    const int top_row = first_row + fresh_lane_id() / 4;
    const QueryHead own[] = {work.row(params.config, top_row),
                             work.row(params.config, top_row + 8)};
    const KeyRange<int32_t> keys[] = {problem.visible(work.request, own[0].query, own[0].query),
                                      problem.visible(work.request, own[1].query, own[1].query)};
    const bool is_scaled = step.is_masked || problem.slopes.is_array() ||
                           !__all_sync(kAllLanes, softmax.has_positive_scales());
    if (FK_RARELY(is_scaled)) {
      softmax.scale(scores);
      if (problem.slopes.is_array()) add_alibi(problem, work, own, first_key, scores);
      if (step.is_masked) add_mask(params, work, own, first_key, scores);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row)
      keep_only(scores, row, {keys[row].begin - first_key, keys[row].end - first_key});
    const auto exponent = softmax.raise(
        scores, is_scaled, [&](int row, float factor) { scale_row(output, row, factor); });
    softmax.accept(Softmax::weigh(scores, exponent, weights));
  }

  // `references` keeps, for each of these rows, what its parked sums are relative to.
  FK_DEVICE void repark(const PrefillParams& params, const PrefillWork& work, int first_row,
                        float* references, ParkingTurn turn) {
    const auto& [problem, split, config] = params;
    const bool is_record = uniform(!work.is_whole());
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = fresh_lane_id() / 4 + 8 * row;
      const QueryHead own = work.row(config, first_row + index);
      void* start =
          problem.out.at(work.request.index, work.request.first_query + own.query, own.head);
      if (is_record) start = work.own_record(params, first_row + index);
      const ParkingRow place(problem, start, is_record, work.first_channel,
                             first_row + index < work.rows);
      kernels::repark(output, row, place, references[index], softmax.reference(row), turn);
    }
  }

  // Adds the records of the second of two parts.
  FK_DEVICE void fold(const PrefillParams& params, const PrefillWork& work, int first_row) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float* record = work.record_of(params, 1, first_row + fresh_lane_id() / 4 + 8 * row);
      Fold fold;
      softmax.adopt(row, fold.weigh(softmax.state(row), params.split, record));
      fold.add<kValueDim % 64 ? 4 : 8>(output, row, output_factor(params, work), record,
                                       params.problem.value_dim());
    }
  }

  // Work in fp16 may have results in bf16.
  FK_DEVICE void write(const AttentionProblem& problem, const OutputRows<kIsBf16>& rows) const {
    rows.write(problem, output, kIsBf16 || problem.out.layout.format == Type::kBf16);
  }

  // Does all of the writing that need not wait for the last sums.
  FK_DEVICE OutputRows<kIsBf16> finish(const PrefillParams& params, const PrefillWork& work,
                                       int first_row, bool has_folded = false) const {
    const auto& [problem, split, config] = params;
    const float factor = has_folded ? 1 : output_factor(params, work);
    const int first = first_row + fragment_row();
    const QueryHead own[] = {work.row(config, first), work.row(config, first + 8)};
    OutputRows<kIsBf16> rows(problem, work.first_channel,
                             {first < work.rows, first + 8 < work.rows}, factor);
    const SoftmaxState states[] = {softmax.state(0), softmax.state(1)};
    if (FK_RARELY(uniform(!work.is_whole() && !has_folded))) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        rows.aim_at_record(split, row, states[row], work.own_record(params, first + 8 * row));
    } else {
      float sinks[] = {-kInfinity, -kInfinity};
      if (FK_RARELY(problem.sinks.is_array()))
        sinks[0] = problem.sinks.at(own[0].head), sinks[1] = problem.sinks.at(own[1].head);
#pragma unroll
      for (int row = 0; row < 2; ++row)
        rows.aim_at_result(
            problem, row, states[row],
            RowTarget(problem, work.request, own[row].query, own[row].head, sinks[row]));
    }
    return rows;
  }

 private:
  static FK_DEVICE float output_factor(const PrefillParams& params, const PrefillWork& work) {
    return params.problem.v_scale.at(work.kv_head) *
           power_of_two(params.config.v.headroom_bits - Softmax::kBoost);
  }

  // Calls `action(score, row, distance from this lane's first key)`.
  template <class Action>
  static FK_DEVICE void for_each(Scores& scores, Action action) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i)
      action(scores[i / 4].value[i % 4], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  static FK_DEVICE void add_alibi(const AttentionProblem& problem, const PrefillWork& work,
                                  const QueryHead (&own)[2], int first_key, Scores& scores) {
    float slope[2], distance[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      slope[row] = problem.slopes.at(own[row].head, work.request.index);
      distance[row] =
          float(work.request.position(own[row].query) - first_key - 2 * fragment_column());
    }
    for_each(scores, [&](float& score, int row, int key) {
      score -= slope[row] * fabsf(distance[row] - key);
    });
  }

  static FK_DEVICE void add_mask(const PrefillParams& params, const PrefillWork& work,
                                 const QueryHead (&own)[2], int first_key, Scores& scores) {
    const Mask& mask = params.problem.mask;
    const int first = first_key + 2 * fragment_column();
    const int last = fk::min(work.keys.end, int32_t(mask.keys)) - 1;
    const char* const rows[] = {mask.row(work.request.index, own[0].head, own[0].query),
                                mask.row(work.request.index, own[1].head, own[1].query)};
    const int covered[] = {rows[0] ? last - first : -1, rows[1] ? last - first : -1};
    if (params.config.has_mask_chunks && mask.type == Type::kF16) {
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        const int row = i % 2, key = i / 2 * 8;
        const float2 biases = unpack<false>(
            load_if(key <= covered[row], stepped(rows[row], first, 2) + 2 * key, uint32_t{0}));
        scores[i / 2].value[2 * row] += biases.x;
        scores[i / 2].value[2 * row + 1] += biases.y;
      }
      return;
    }
    if (mask.key_stride <= 4) {
#pragma unroll
      for (const char* row : rows)
        prefetch_line_if(row != nullptr,
                         stepped(row, fk::min(first_key + kKeys / 4 * fragment_column(), last),
                                 int32_t(mask.key_stride)));
    }
    // Sixteen keys at a time, whose scores then move to the end. Unrolled, this would be a fifth of
    // a kernel's code.
#pragma unroll 1
    for (int done = 0; done < kKeys; done += 16) {
      Accumulator sums[] = {scores[0], scores[1]};
      const auto add = [&](auto neutral, auto bias) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int row = i / 2 % 2, key = done + i / 4 * 8 + i % 2;
          sums[i / 4].value[i % 4] +=
              bias(load_if(key <= covered[row],
                           stepped(rows[row], first + key, int32_t(mask.key_stride)), neutral));
        }
      };
      if (mask.type == Type::kBool) {
        add(uint8_t{1}, [](uint32_t bits) { return bits ? 0 : -kInfinity; });
      } else if (mask.type == Type::kF32) {
        add(uint32_t{0}, [](uint32_t bits) { return __uint_as_float(bits); });
      } else {
        add(uint16_t{0}, [&](uint32_t bits) {
          return float_from_bits(mask.type == Type::kF16 ? Type::kF16 : Type::kBf16, bits);
        });
      }
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i)
        scores[i] = i + 2 < kKeys / 8 ? scores[i + 2] : sums[i + 2 - kKeys / 8];
    }
  }
};

}  // namespace fatattn::kernels::prefill
