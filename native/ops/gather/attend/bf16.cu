// Gathering from a bf16 cache on Hopper, for 64 rows. One warpgroup holds the queries in registers,
// scores each tile and does the softmax. Two more each hold half of the output, add up the values,
// and fill the stages, which run on from one part into the next.
#include "fatkernels/ptx/variants.h"
#include "ops/attention/common/epilogue.cuh"
#include "ops/attention/common/softmax.cuh"
#include "ops/gather/attend/bf16_stages.cuh"

namespace fatattn::kernels {

using namespace gather;

enum NamedBarrier { kScorers = 1, kAdders };

template <bool kHasRope>
class Bf16Scorer {
 public:
  FK_DEVICE explicit Bf16Scorer(const GatherProblem& problem) : problem_(problem) {}

  FK_DEVICE void attend(int part_index) {
    const GatherPart& part = header().queue.parts[part_index];
    Softmax softmax;
    const float scale = problem_.scale * problem_.k_scale.at(0);
    softmax.set_scale(0, scale);
    softmax.set_scale(1, scale);
    // A plain tile does not look for the greatest score.
    const int plain_keys = problem_.has_max_scores ? 0 : problem_.end_for(part, 0) - part.begin;
    const int tiles = tiles_of(part, kKeys), plain_tiles = uniform(plain_keys / kKeys);
    Matrices queries[kLatentDim / 16];
    take_queries(queries);
#pragma unroll 1
    for (int index = 0; index < tiles; ++index, ++entry_.number) {
      Softmax::Scores dots;
      Softmax::Weights weights;
      hand_over_and_dot(index > 0, queries, dots);
      const float2 shrink =
          weigh(softmax, part, index, index > 0 && index < plain_tiles, dots, weights);
      if (thread_ % 4 == 0) header().shrink[entry_.stage()][thread_ / 4] = shrink;
      store(weights);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const SoftmaxState state = softmax.state(row);
      const int index = own_row(row);
      const bool leads = fresh_lane_id() % 4 == 0;
      if (leads) header().states[part_index % 2][index] = state;
      if (FK_RARELY(problem_.has_statistics) && leads && part.parts == 1 && index < part.rows)
        problem_.write_statistics(part, index, state);
    }
    fence_async_access();
    hand_over(entry_ + -1);
  }

 private:
  using Softmax = TileSoftmax<kKeys, true>;

  static FK_DEVICE int own_row(int row) {
    return 16 * fresh_warp_id() + fresh_lane_id() / 4 + 8 * row;
  }
  static FK_DEVICE void hand_over(Entry entry) { header().weighed[entry.stage()].arrive(); }
  FK_DEVICE void wait_until_full() const { header().full[entry_.stage()].wait(entry_.phase()); }

  FK_DEVICE void take_queries(Matrices (&queries)[kLatentDim / 16]) {
    const int warp = fresh_warp_id();
#pragma unroll
    for (int half = 0; half < kQueryEntries; ++half, ++entry_.number) {
      wait_until_full();
      SharedTile<kRows> staged = entry_.queries(), rope = rope_queries();
      staged.lane = rope.lane = fresh_lane_id();
      if (kHasRope && half == 1) {
#pragma unroll
        for (int step = 0; step < kRopeDim / 16; ++step)
          rope.store(warp, step, staged.a_operand(warp, 4 * kQuerySlabs + step));
        fence_async_access();
        sync_at(kScorers, kWarpgroupThreads);
      }
#pragma unroll
      for (int step = 0; step < 4 * kQuerySlabs; ++step)
        queries[4 * kQuerySlabs * half + step] = staged.a_operand(warp, step);
      hand_over(entry_);
    }
  }

  // The tile before is handed over late, so that its sums fill the time of this one's softmax.
  FK_DEVICE void hand_over_and_dot(bool has_tile_before, const Matrices (&queries)[kLatentDim / 16],
                                   Softmax::Scores& dots) const {
    constexpr int kLatentSteps = kLatentDim / 16, kSteps = kLatentSteps + kHasRope * kRopeDim / 16;
    wait_until_full();
    fence_async_access();
    begin_products();
    const auto keys = [&](int step) {
      return entry_.moved(Descriptor::over_channels(SharedTile<kKeys>{shared_at(0)}, step));
    };
    wgmma<true, false, false>(dots, queries[0], keys(0));
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      if (step == kSteps - 6 && has_tile_before) hand_over(entry_ + -1);
      if (step < kLatentSteps) {
        wgmma<true, true, false>(dots, queries[step], keys(step));
      } else {
        wgmma<true, true, false>(
            dots, Descriptor::over_channels(rope_queries(), step - kLatentSteps), keys(step));
      }
    }
    commit_products();
    wait_for_products<0>(dots);
  }

  // Gives the factors by which earlier sums must shrink.
  FK_DEVICE float2 weigh(Softmax& softmax, const GatherPart& part, int index, bool may_be_plain,
                         Softmax::Scores& dots, Softmax::Weights& weights) const {
    const auto real = [&] {  // of a lane's two columns
      return reinterpret_cast<const uint2*>(header().real[entry_.stage()])[thread_ % 4];
    };
    if (!FK_RARELY(!may_be_plain)) {
      const auto sums = Softmax::weigh(dots, softmax.exponent(), weights);
      const uint2 bits = real();
      if (!FK_RARELY(!__all_sync(kAllLanes, sums.are_safe() && (bits.x & bits.y) == kAllReal))) {
        softmax.accept(sums);
        return {1, 1};
      }
    }
    const bool is_scaled = uniform(!softmax.has_positive_scales());
    if (FK_RARELY(is_scaled)) softmax.scale(dots);
    const uint2 bits = real();
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (!((i % 2 ? bits.y : bits.x) >> (i / 4 * 4) & 1)) dots[i / 4].value[i % 4] = -kInfinity;
    }
    if (!problem_.has_lists) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        keep_only(dots, row,
                  {0, problem_.end_for(part, own_row(row)) - part.begin - index * kKeys});
    }
    float2 shrink{1, 1};
    const auto exponent = softmax.raise(
        dots, is_scaled, [&](int row, float factor) { (row ? shrink.y : shrink.x) = factor; });
    softmax.accept(Softmax::weigh(dots, exponent, weights));
    return shrink;
  }

  FK_DEVICE void store(const Softmax::Weights& weights) const {
    const int lane = thread_ % kWarpSize, row = thread_ / kWarpSize * 16 + lane % 16;
    if (kHasRope) sync_at(kScorers, kWarpgroupThreads);  // no warp still reads the rope channels
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      store_matrices(entry_.at(offset_of_weights(step) + 16 * (lane / 16 * kRows + row)),
                     weights[step]);
  }

  const GatherProblem& problem_;
  const uint32_t thread_ = held(threadIdx.x);
  Entry entry_;
};

template <bool kHasRope>
class Bf16Adder {
 public:
  FK_DEVICE explicit Bf16Adder(const GatherParams& params) : params_(params) {}

  FK_DEVICE void attend_batch() {
    const int parts = uniform(header().queue.count);
    if (parts == 0) return;
    filler_.start_batch();
    // The first part starts some steps early, to fill the stages.
    int early = kAhead;
    entry_.number -= kAhead;
#pragma unroll 1
    for (int part_index = 0; part_index < parts; ++part_index, early = 0) {
      const GatherPart& part = header().queue.parts[part_index];
      const int tiles = tiles_of(part, kKeys);
      Output output = {};
#pragma unroll 1
      for (int index = -kQueryEntries - early; index < tiles; ++index, ++entry_.number) {
        if (index >= -kQueryEntries) header().weighed[entry_.stage()].wait(entry_.phase());
        if (!FK_RARELY(index < 0)) {
          start_adding(output);
          refill(parts);
          wait_for_products<0>(output);
        } else {
          refill(parts);
        }
      }
      write(output, part, header().states[part_index % 2]);
    }
  }

 private:
  static constexpr int kChannels = kLatentDim / 2, kVec8s = kChannels / kVec8;
  using Output = Accumulator[kVec8s];
  static constexpr int kAhead = kStages - 1;

  // The stage of the entry before, while this one's products run.
  FK_DEVICE void refill(int parts) {
    filler_.look_ahead();
    sync_at(kAdders, kAdderThreads);
    filler_.load(entry_ + kAhead, parts);
  }

  FK_DEVICE int first_channel() const { return warp_ / kWarpgroupWarps * kChannels; }
  FK_DEVICE int own_row(int row) const {
    return warp_ % kWarpgroupWarps * 16 + fresh_lane_id() / 4 + 8 * row;
  }

  FK_DEVICE void start_adding(Output& output) const {
    const float2 shrink =
        header().shrink[entry_.stage()][warp_ % kWarpgroupWarps * 8 + filler_.lane() / 4];
    if (FK_RARELY(__any_sync(kAllLanes, shrink.x != 1 || shrink.y != 1))) {
      scale_row(output, 0, shrink.x);
      scale_row(output, 1, shrink.y);
    }
    const SharedTile<kKeys> values{shared_at(0) + first_channel() / 64 * kSlabBytes};
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma<true, true, true>(
          output, entry_.moved(Descriptor::of_vec8s(shared_at(offset_of_weights(step)))),
          entry_.moved(Descriptor::over_rows(values, step)));
    }
    commit_products();
  }

  // A row at a time, since few registers are left.
  FK_DEVICE void write(const Output& output, const GatherPart& part,
                       const SoftmaxState* states) const {
    const GatherProblem& problem = params_.problem;
    const RowLayout& layout = problem.out.layout;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = own_row(row), column = fresh_lane_id() % 4;
      const int channel = first_channel() + 2 * column;
      const bool is_real = index < part.rows;
      float factor = problem.k_scale.at(0);
      const auto values = [&](int vec8) {
        const float* sums = output[vec8].value + 2 * row;
        return float2{sums[0] * factor, sums[1] * factor};
      };
      const auto pair = [&](int vec8) { return pack_bf16(values(vec8).x, values(vec8).y); };
      if (uniform(part.parts > 1)) {
        char* first = reinterpret_cast<char*>(own_record(params_, part, index) + channel);
        store_if(is_real && channel == 0, first + 4 * kLatentDim,
                 bit_cast<Words<8>>(states[index]));
#pragma unroll
        for (int vec8 = 0; vec8 < kVec8s; ++vec8)
          store_if(is_real, first + 32 * vec8, bit_cast<Words<8>>(values(vec8)));
        continue;
      }
      const RowTarget target = problem.target(part, index);
      const RowTarget::Finish finish = target.finish(states[index]);
      store_if(is_real && channel == 0 && problem.lse.data, target.lse,
               bit_cast<Words<4>>(finish.lse));
      factor *= finish.factor;
      if (FK_RARELY(layout.alignment < 8)) {
        char* out = target.out + offset_of(channel, layout.channel_stride);
#pragma unroll
        for (int vec8 = 0; vec8 < kVec8s; ++vec8, out += kVec8 * layout.channel_stride) {
          asm volatile("" : "+l"(out));
          store_if(is_real, out, uint16_t(pair(vec8)));
          store_if(is_real, out + layout.channel_stride, uint16_t(pair(vec8) >> 16));
        }
        continue;
      }
      char* first = target.out + 2 * (first_channel() + traded_channel(column));
#pragma unroll
      for (int vec8 = 0; vec8 < kVec8s; vec8 += 2)
        store_if(is_real, first + 16 * vec8, traded(column % 2, pair(vec8), pair(vec8 + 1)));
    }
  }

  const GatherParams& params_;
  const uint32_t warp_ = warp_id() - kWarpgroupWarps;
  StageFiller<kHasRope> filler_{params_.problem, int(warp_)};
  Entry entry_;
};

template <bool kHasRope>
__global__ void __launch_bounds__(kGatherBf16Threads, 1)
    mla_gather_bf16(const __grid_constant__ GatherParams params) {
  if (threadIdx.x == kWarpSize) {
    for (Barrier& full : header().full) full.init(StageFiller<kHasRope>::kArrivals);
    for (Barrier& weighed : header().weighed) weighed.init(kWarpgroupThreads);
    header().all_came.init(kGatherBf16Threads);
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  PartQueue& queue = header().queue;
  if (warp_id() < kWarpgroupWarps) {
    raise_registers_to<184>();
    Bf16Scorer<kHasRope> scorer(params.problem);
    queue.for_each_in_role<true>(params, header().all_came,
                                 [&](int index) { scorer.attend(index); });
  } else {
    lower_registers_to<160>();
    Bf16Adder<kHasRope> adder(params);
    queue.for_each_batch<false>(
        params, [&] { adder.attend_batch(); }, [] { header().all_came.arrive_and_wait(); });
  }
}

FK_GROUP(mla_gather_bf16_wgmma) {
  return listed_variants<mla_gather_bf16<false>, mla_gather_bf16<true>>();
}

}  // namespace fatattn::kernels
