// Combines the parts of a split request inside the kernel that made them: a second launch would
// cost more than a small call does.
//
// The last block to arrive combines the parts; see arrivals.cuh. When that is a lot of work, some
// earlier ones help with a slice each. Whoever does a slice, its sums have the same order, and the
// result the same bits.
#pragma once

#include "fatkernels/ptx/copy.cuh"
#include "fatkernels/ptx/mma.cuh"
#include "ops/attention/common/arrivals.cuh"
#include "ops/attention/common/partial.cuh"
#include "ops/attention/common/team.cuh"

namespace fatattn::kernels {

struct Destination {
  float* record;  // in slot zero
  RowTarget target;
};

// It lives in shared memory. A lane makes kBatch reads at once: of as many parts, or where the
// parts are few, of kRowQuads quads of a row.
template <int kBatch, int kRowQuads = 0>
class CombinerOf {
 public:
  CombinerOf() = default;

  // For block `own` of `blocks`, whose first row has `record`.
  FK_DEVICE CombinerOf(const AttentionProblem& problem, const KeySplit& split, const Slots& slots,
                       float* record, int own, int blocks, int rows, int warps = warp_count())
      : arrivals_(slots.count == 1 ? nullptr
                                   : reinterpret_cast<uint64_t*>(split.in_slot(record, slots[0]) +
                                                                 split.counter_offset())),
        own_(own),
        blocks_(blocks),
        quad_bits_(takes_rows(slots.count)
                       ? bit_width((problem.value_dim() - 1) / (4 * fk::max(kRowQuads, 1)))
                       : 5 - fk::min(bit_width((slots.count - 1) / kBatch), 5)),
        chunk_bits_(fk::max(bit_width((problem.value_dim() - 1) / 4) - quad_bits_, 0)),
        tasks_(takes_rows(slots.count) ? ceil_div(rows << quad_bits_, kWarpSize)
                                       : rows << chunk_bits_),
        rows_(rows) {
    // The last part is never a helper, since its block may have other requests to go on to.
    const bool is_much = split.is_one_wave && tasks_ > warps && blocks > 2;
    helpers_ = is_much ? fk::min(ceil_div(tasks_, kTasksPerHelper), blocks - 1) : 0;
  }

  // See Arrivals.
  FK_DEVICE uint64_t peek() const { return arrivals_.peek(); }
  FK_DEVICE void open(uint64_t peeked) const { arrivals_.open(peeked); }

  // Opens it in one step. True if the block must fold, and not combine; see fold.cuh.
  FK_DEVICE bool open_or_claim(bool can_fold) const {
    const uint64_t peeked = peek();
    open(peeked);
    return can_fold && own_ == 0 && blocks_ == 2 && arrivals_.take_over(peeked);
  }

  // The whole team calls this, after storing its partial results.
  template <class DestinationOf, class Team = WholeBlock>
  FK_DEVICE void combine(const AttentionProblem& problem, const KeySplit& split, const Slots& slots,
                         DestinationOf destination_of, Team team = {}) {
    team.sync();
    if (team.warp() == 0) {
      const auto verdict = arrivals_.arrive(uniform(blocks_), uniform(own_ < helpers_),
                                            uniform(helpers_), kMostPolls);
      if (lane_id() == 0) verdict_ = verdict;
    }
    // A task is a chunk of one row, for one warp, whose lanes spread over its quads and its parts.
    // With few parts it is some whole rows.
    const int count = uniform(slots.count), tasks = uniform(tasks_),
              quad_bits = uniform(quad_bits_);
    const int lane = fresh_lane_id(), part_lane = lane >> quad_bits,
              quad = lane & ((1 << quad_bits) - 1);
    team.sync();
    if (uniform(verdict_) == Arrivals::kNothing) return;

    const int sharers = uniform(verdict_ == Arrivals::kEverything ? 1 : helpers_);
    const int first = uniform(verdict_ == Arrivals::kEverything ? 0 : own_) + team.warp() * sharers;
#pragma unroll 1
    for (int task = first; task < tasks; task += sharers * team.warps()) {
      if (takes_rows(count)) {
        const int row = (task * kWarpSize + lane) >> quad_bits;
        const Destination destination = destination_of(fk::min(row, rows_ - 1));
        const int first_channel = row < rows_ ? 4 * quad : problem.value_dim();
        combine_row(problem, split, slots, count, destination, first_channel, 4 << quad_bits);
        continue;
      }
      const int channel = 4 * (((task & ((1 << chunk_bits_) - 1)) << quad_bits) + quad);
      const bool is_real = channel < problem.value_dim();
      const Destination destination = destination_of(task >> chunk_bits_);
      Partial total =
          Partial::combine<kBatch>(part_lane, kWarpSize >> quad_bits, count, [&](int part) {
            return Partial::load(split.in_slot(destination.record, slots[part]),
                                 is_real ? channel : 0, split.state_offset());
          });
      total.combine_lanes(1 << quad_bits);
      if (is_real && part_lane == 0)
        destination.target.write(problem, total.state, channel, total.sums);
    }
  }

 private:
  static constexpr int kTasksPerHelper = 4;
  static constexpr int kMostPolls = 16 * kBatch;

  static FK_DEVICE bool takes_rows(int parts) {
    return kRowQuads && parts * kRowQuads <= 3 * kBatch;
  }

  static FK_DEVICE void combine_row(const AttentionProblem& problem, const KeySplit& split,
                                    const Slots& slots, int count, const Destination& destination,
                                    int first_channel, int step) {
    if constexpr (kRowQuads > 0) {
      constexpr int kParts = kBatch / kRowQuads;
      const auto channel = [&](int quad) { return first_channel + quad * step; };
      Partial totals[kRowQuads];
#pragma unroll 1
      for (int first = 0; first < count; first += kParts) {
        Partial parts[kRowQuads][kParts];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int part = i / kRowQuads, quad = i % kRowQuads;
          parts[quad][part] = Partial::load(
              split.in_slot(destination.record, slots[fk::min(first + part, count - 1)]),
              fk::min(channel(quad), (problem.value_dim() - 1) & -4), split.state_offset());
          parts[quad][part].state = parts[0][part].state;
        }
#pragma unroll
        for (int quad = 0; quad < kRowQuads; ++quad) {
          totals[quad].add(parts[quad], [&](int part) { return first + part < count; });
        }
      }
      write_row(problem, destination.target, totals, first_channel, step);
    }
  }

  // Unrolled for every type and stride, this would be most of a kernel's code.
  template <int kQuads>
  static FK_DEVICE void write_row(const AttentionProblem& problem, const RowTarget& target,
                                  Partial (&totals)[kQuads], int channel, int step) {
    const RowLayout& layout = problem.out.layout;
    if (FK_RARELY(layout.format == Type::kF32 || layout.alignment < 8)) {
#pragma unroll 1
      for (int quad = 0; quad < kQuads; ++quad, channel += step) {
        if (channel < problem.value_dim())
          target.write(problem, totals[0].state, channel, totals[0].sums);
#pragma unroll
        for (int i = 1; i < kQuads; ++i) memcpy(totals[i - 1].sums, totals[i].sums, 16);
      }
      return;
    }
    const auto [factor, lse] = target.finish(totals[0].state);
    store_if(channel == 0 && problem.lse.data, target.lse, bit_cast<Words<4>>(lse));
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad, channel += step) {
      totals[quad].scale_sums(factor);
      const auto pair = [&](int first) {
        const float x = totals[quad].sums[first], y = totals[quad].sums[first + 1];
        return layout.format == Type::kBf16 ? pack<true>(x, y) : pack<false>(x, y);
      };
      store_if(channel < problem.value_dim(), target.out + 2 * channel,
               Words<8>{{pair(0), pair(2)}});
    }
  }

  Arrivals arrivals_;
  int own_, blocks_;
  int quad_bits_, chunk_bits_, tasks_, rows_;
  int helpers_;
  int verdict_;
};

using Combiner = CombinerOf<4>;
// Where there is much to combine, and there are registers for it.
using WideCombiner = CombinerOf<16, 8>;

}  // namespace fatattn::kernels
