// Finds how much of a segment its end state depends on.
//
// A token multiplies the old state by diag(e^a) (I - b k k^T), whose norm is at most
// max(e^a) max(1, |1 - b |k|^2|). Once the product of those is negligible, so is all that came
// before.
#include "common/raw_vec8.cuh"
#include "fatkernels/ptx/variants.h"
#include "ops/kda/chunked/segments.cuh"
#include "ops/kda/pending_quad.cuh"
#include "ops/kda/quick_gates.cuh"

namespace fatattn::kernels {

using namespace kda;

// 2^-40: below fp32's rounding, even if the old state was 65,000 times as large.
constexpr float kLogNegligible = -40 / kLog2e;

class Survey {
 public:
  static constexpr int kWarps = kSurveyThreads / kWarpSize;

  struct Shared {
    alignas(16) float gate_bias[kMostCutDim];
    float sums[kWarps];
  };

  FK_DEVICE Survey(const KdaProblem& problem, const Work& work, Shared& shared)
      : problem_(problem), work_(work), shared_(shared) {}

  // In whole chunks from the end, or zero if they are more than `most`.
  FK_DEVICE int remembered_tokens(int most) const {
    const int length = work_.segment.tokens;
    float total = 0;
#pragma unroll 1
    for (int done = 0; done < most;) {
      const float own = log_growth(fk::max<int>(length - 1 - done - threadIdx.x / kLanes, 0));
      const float sum = lanes_sum<kLanes, kWarpSize>(own);
      if (lane_id() == 0) shared_.sums[threadIdx.x / kWarpSize] = sum;
      __syncthreads();
#pragma unroll 1
      for (int warp = 0; warp < kWarps && done < most; warp += 2) {
        total += shared_.sums[warp] + shared_.sums[warp + 1];
        done += kChunkTokens;
        if (total < kLogNegligible) return done;
      }
      // At this rate it will not get there.
      if (!(total * float(most) < kLogNegligible * float(done))) break;
    }
    return 0;
  }

 private:
  static constexpr int kLanes = 2 * kWarpSize / kChunkTokens;  // for a token
  static constexpr int kVec8s = kMostCutDim / kVec8 / kLanes;  // for a lane

  // Past the row's end, the first again.
  FK_DEVICE int channel(int i) const { return is_real(i) ? kVec8 * vec8(i) : 0; }
  FK_DEVICE bool is_real(int i) const { return kVec8 * vec8(i) < problem_.dim(); }
  static FK_DEVICE int vec8(int i) { return i * kLanes + threadIdx.x % kLanes; }

  // Every load is on its way before the first is waited for.
  FK_DEVICE float log_growth(int token) const {
    const KdaProblem& p = problem_;
    const Starts starts = work_.starts(p);
    const char* row = work_.row(starts.gates, p.g.token_stride, token);
    RawVec8 gates[kVec8s];
#pragma unroll
    for (int i = 0; i < kVec8s; ++i)
      gates[i] = RawVec8::aligned_if(true, p.g.layout.format, row, channel(i) / kVec8);
    const uint32_t beta = load_float_bits_if(true, p.beta.layout.format,
                                             work_.row(starts.betas, p.beta.token_stride, token));
    const uint32_t a_log = load_float_bits_if(p.a_log.is_array(), p.a_log.type, p.a_log.data,
                                              work_.head * p.a_log.head_stride);
    const bool has_channel = threadIdx.x < p.dim();
    const uint32_t bias = load_float_bits_if(
        p.dt_bias && has_channel, p.dt_bias.layout.format, p.dt_bias.at(0, 0, work_.head),
        offset_of(threadIdx.x, p.dt_bias.layout.channel_stride));
    if (has_channel) shared_.gate_bias[threadIdx.x] = widened(p.dt_bias.layout.format, bias);
    __syncthreads();

    // A normalized key is no longer than one.
    const float squares =
        p.normalizes ? 1 : key_squares(work_.row(starts.keys, p.k.token_stride, token));
    const float erased = quick_strength(p, widened(p.beta.layout.format, beta)) * squares;
    const Type type = p.g.layout.format;
    const float slowest = type == Type::kBf16  ? slowest_gate<Type::kBf16>(gates)
                          : type == Type::kF32 ? slowest_gate<Type::kF32>(gates)
                                               : slowest_gate<Type::kF16>(gates);
    return quick_log_decay(p, slowest, fast_exp(widened(p.a_log.type, a_log))) +
           quick_log(fmaxf(fabsf(1 - erased), 1));
  }

  template <Type kType>
  FK_DEVICE float slowest_gate(RawVec8 (&gates)[kVec8s]) const {
    // An activation turns the least gate into the slowest decay.
    const float sign = problem_.gate == Gate::kAsGiven ? 1 : -1;
    float slowest = -kInfinity;
#pragma unroll
    for (int i = 0; i < kVec8s; ++i) {
      gates[i].type = kType;
      const Vec8 own = gates[i].decoded();
      const auto bias = load_as<Words<32>>(reinterpret_cast<char*>(shared_.gate_bias + channel(i)));
#pragma unroll
      for (int j = 0; j < kVec8; ++j)
        slowest = fmaxf(slowest, sign * (own.values[j] + __uint_as_float(bias.word[j])));
    }
    return sign * lanes_max<1, kLanes>(slowest);
  }

  FK_DEVICE float key_squares(const char* row) const {
    float squares = 0;
#pragma unroll 1
    for (int i = 0; i < kVec8s; ++i) {
      const auto keys = load_chunk_if<Words<16>>(is_real(i), row + 2 * channel(i));
#pragma unroll
      for (int j = 0; j < kVec8; ++j) {
        const float k = widened(problem_.k.layout.format, keys.word[j / 2] >> j % 2 * 16);
        squares += k * k;
      }
    }
    return lanes_sum<1, kLanes>(squares);
  }

  const KdaProblem& problem_;
  const Work& work_;
  Shared& shared_;
};

// See KdaParams::is_in_place.
FK_DEVICE void copy_initial_state(const KdaProblem& problem, const Segments& segments,
                                  const Work& work) {
  constexpr int kQuads = kMostCutDim / 4, kRows = kSurveyThreads / kQuads, kEach = 8;
  const Rows& states = problem.initial_state;
  const int channel = threadIdx.x % kQuads * 4;
  float* copy = segments.end_state(work.record, work.head, problem.heads) + channel;
#pragma unroll 1
  for (int first = 0; first < segments.value_rows; first += kEach * kRows) {
    const auto row = [&](int i) { return first + i * kRows + int(threadIdx.x) / kQuads; };
    PendingQuad quads[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      quads[i].fetch(states.layout, states.at<int64_t>(work.segment.slot, row(i), work.head),
                     channel, row(i) < problem.value_dim());
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      store_if(row(i) < segments.value_rows && channel < segments.dim,
               reinterpret_cast<char*>(copy + row(i) * segments.dim),
               bit_cast<uint4>(quads[i].values(states.layout.format)));
    }
  }
}

// Blocks are numbered by record and head.
__global__ void __launch_bounds__(kSurveyThreads, 1)
    kda_survey(const FK_GRID_CONSTANT KdaParams params) {
  __shared__ Survey::Shared shared;
  const auto& [problem, config] = params;
  wait_for_previous_kernel();
  let_next_kernel_start();
  Work work{};
  work.head = blockIdx.x % problem.heads;
  const bool is_cut =
      find_segment(problem, config.tails.segments, blockIdx.x / problem.heads, work);
  const int tokens =
      is_cut ? Survey(problem, work, shared).remembered_tokens(config.tails.longest) : kChunkTokens;
  if (threadIdx.x == 0) config.tails.tokens[blockIdx.x] = tokens;
  if (is_cut && work.is_first && tokens && params.is_in_place())
    copy_initial_state(problem, config.tails.segments, work);
}

FK_GROUP(kda_survey) { return listed_variants<kda_survey>(); }

}  // namespace fatattn::kernels
