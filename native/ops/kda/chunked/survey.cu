// Finds how much of a segment its end state depends on.
//
// A token multiplies the old state by diag(e^a) (I - b k k^T), whose norm is at most
// max(e^a) max(1, |1 - b |k|^2|). Once the product of those is negligible, so is all that came
// before.
#include "fatkernels/ptx/variants.h"
#include "ops/kda/chunked/segments.cuh"

namespace fatattn::kernels {

using namespace kda;

// 2^-40: below fp32's rounding, even if the old state was 65,000 times as large.
constexpr float kLogNegligible = -40 / kLog2e;

class Survey {
 public:
  static constexpr int kWarps = kSurveyThreads / kWarpSize;

  struct Shared {
    float gate_bias[128];
    float sums[kWarps];
  };

  FK_DEVICE Survey(const KdaProblem& problem, const Work& work, Shared& shared)
      : problem_(problem), work_(work), shared_(shared) {}

  // In whole chunks from the end, or zero if the start matters too.
  FK_DEVICE int remembered_tokens() const {
    const int length = work_.segment.tokens;
    float total = 0;
    for (int done = 0; done < length;) {
      const float own = log_growth(fk::max<int>(length - 1 - done - threadIdx.x / kLanes, 0));
      const float sum = lanes_sum<kLanes, kWarpSize>(own);
      if (lane_id() == 0) shared_.sums[threadIdx.x / kWarpSize] = sum;
      __syncthreads();
      for (int warp = 0; warp < kWarps && done < length; warp += 2) {
        total += shared_.sums[warp] + shared_.sums[warp + 1];
        done += kChunkTokens;
        if (total < kLogNegligible) return done;
      }
      // At this rate it will not get there.
      if (!(total * float(length) < kLogNegligible * float(done))) break;
    }
    return 0;
  }

 private:
  static constexpr int kLanes = 2 * kWarpSize / kChunkTokens;  // for a token
  static constexpr int kVec8s = 128 / kVec8 / kLanes;          // for a lane

  // Past the row's end, the first again.
  FK_DEVICE int channel(int i) const { return is_real(i) ? kVec8 * vec8(i) : 0; }
  FK_DEVICE bool is_real(int i) const { return kVec8 * vec8(i) < problem_.dim(); }
  static FK_DEVICE int vec8(int i) { return i * kLanes + threadIdx.x % kLanes; }

  // Every load is on its way before the first is waited for.
  FK_DEVICE float log_growth(int token) const {
    const KdaProblem& p = problem_;
    const Starts starts = work_.starts(p);
    const char* keys = work_.row(starts.keys, p.k.token_stride, token);
    const char* gates = work_.row(starts.gates, p.g.token_stride, token);
    const Type gate_type = p.g.layout.format;
    const bool is_wide = gate_type == Type::kF32;
    Words<16> key[kVec8s], low[kVec8s], high[kVec8s] = {};
#pragma unroll
    for (int i = 0; i < kVec8s; ++i) {
      key[i] = load_as<Words<16>>(keys + 2 * channel(i));
      low[i] = load_as<Words<16>>(gates + (is_wide ? 4 : 2) * channel(i));
      if (is_wide) high[i] = load_as<Words<16>>(gates + 4 * channel(i) + 16);
    }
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

    // An activation turns the least gate into the slowest decay.
    const float sign = p.gate == Gate::kAsGiven ? 1 : -1;
    float squares = 0, slowest = -kInfinity;
#pragma unroll
    for (int n = 0; n < kVec8s * kVec8; ++n) {
      const int i = n / kVec8, j = n % kVec8;
      const float k = widened(p.k.layout.format, key[i].word[j / 2] >> j % 2 * 16);
      squares += is_real(i) ? k * k : 0;
      const uint32_t bits =
          is_wide ? (j < 4 ? low : high)[i].word[j % 4] : low[i].word[j / 2] >> j % 2 * 16;
      slowest =
          fmaxf(slowest, sign * (widened(gate_type, bits) + shared_.gate_bias[channel(i) + j]));
    }
    squares = lanes_sum<1, kLanes>(squares);
    const float factor = p.normalizer(squares);
    const float erased =
        p.write_strength(widened(p.beta.layout.format, beta)) * squares * factor * factor;
    return p.log_decay(sign * lanes_max<1, kLanes>(slowest), expf(widened(p.a_log.type, a_log))) +
           logf(fmaxf(fabsf(1 - erased), 1));
  }

  const KdaProblem& problem_;
  const Work& work_;
  Shared& shared_;
};

// Blocks are numbered by record and head.
__global__ void __launch_bounds__(kSurveyThreads, 1)
    kda_survey(const FK_GRID_CONSTANT KdaParams params) {
  __shared__ Survey::Shared shared;
  const auto& [problem, config] = params;
  wait_for_previous_kernel();
  let_next_kernel_start();
  Work work{};
  work.head = blockIdx.x % problem.heads;
  if (!find_segment(problem, config.segments, blockIdx.x / problem.heads, work)) return;
  const int tokens = Survey(problem, work, shared).remembered_tokens();
  if (threadIdx.x == 0) config.segments.remembered(work.record, work.head, problem.heads) = tokens;
}

FK_GROUP(kda_survey) { return listed_variants<kda_survey>(); }

}  // namespace fatattn::kernels
