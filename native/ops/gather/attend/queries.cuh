// One row of queries, as eight lanes take it to shared memory in steps of 16 channels.
//
// Where they meet e4m3 they become fp16, after a power of two has brought bf16 into its range.
// ldmatrix gives a lane four neighbouring channels of e4m3, so theirs are ordered likewise.
#pragma once

#include "fatkernels/ptx/mma.cuh"
#include "ops/gather/attend/parts.cuh"

namespace fatattn::kernels::gather {

constexpr int kMostSteps = (kLatentDim + kRopeDim) / 16;

// Of the 16 channels from 16 * step.
FK_HD constexpr bool is_e4m3_step(Type format, int step) {
  return format != Type::kBf16 &&
         (!is_packed(format) || 16 * step < packed_format(format).fp8_channels);
}

template <Type kFormat, bool kIsBf16>
class QueryRow {
 public:
  static constexpr int kLanes = 8;

  // Rows past the last repeat it.
  FK_DEVICE QueryRow(const GatherProblem& problem, const GatherPart& part, int row) {
    const int real_row = fk::min(row, part.rows - 1), own = own_;
    const char* latent = problem.row_in(problem.q, part, real_row) + 32 * own;
    const char* rope = FK_RARELY(problem.q_rope)
                           ? problem.row_in(problem.q_rope, part, real_row) + 32 * own
                           : latent + 2 * kLatentDim;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn < kTurns - 1 || 16 * step_of(turn) < problem.pool().channels)
        words_[turn] = load_as<Words<32>>(turn < kTurns - 1 ? latent + 32 * kLanes * turn : rope);
    }
  }

  // The exponent of that power of two. A whole warp calls this.
  FK_DEVICE int shift() const {
    if constexpr (!kConverts) return 0;
    Pair greatest = 0;
#pragma unroll
    for (int i = 0; i < 8 * kTurns; ++i) {
      if (is_e4m3_step(kFormat, step_of(i / 8)))
        greatest = bf16_max_magnitude(greatest, words_[i / 8].word[i % 8]);
    }
    const float2 both = unpack<true>(greatest);
    return fp16_shift(lanes_max<1, kLanes>(fmaxf(both.x, both.y)));
  }

  // Calls `store(step, words)`. Steps that stay bf16 are multiplied too, if kScalesAll.
  template <bool kScalesAll, class Store>
  FK_DEVICE void convert(float factor, Store store) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int step = step_of(turn);
      Words<32> stored = words_[turn];
      if (is_e4m3_step(kFormat, step)) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float2 x = unpack<true>(words_[turn].word[i]);
          stored.word[i % 2 * 4 + i / 2] =
              kConverts ? pack_f16(x.x * factor, x.y * factor) : words_[turn].word[i];
        }
      } else if constexpr (kScalesAll) {
#pragma unroll
        for (Pair& pair : stored.word) pair = bf16_mul(pair, pack_bf16(factor, factor));
      }
      if (step < kMostSteps) store(step, stored);
    }
  }

 private:
  static constexpr int kTurns = ceil_div(kMostSteps, kLanes);
  static constexpr bool kConverts = kIsBf16 && kFormat != Type::kBf16;

  FK_DEVICE int step_of(int turn) const { return kLanes * turn + own_; }

  uint32_t own_ = fresh_thread_id() % kLanes;
  Words<32> words_[kTurns] = {};
};

}  // namespace fatattn::kernels::gather
