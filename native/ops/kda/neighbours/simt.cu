// The delta rule's neighbours in a layer: the short convolution and the gated norm.
#include "fatkernels/ptx/grid.cuh"
#include "fatkernels/ptx/variants.h"
#include "ops/kda/neighbours/conv_step.cuh"
#include "ops/kda/pending_quad.cuh"

namespace fatattn::kernels {

using namespace fk::ptx;

// Blocks lie along the channels in x, and take the tasks in turn in y.
template <Type kType>
__global__ void __launch_bounds__(kNeighbourThreads)
    short_conv(const FK_GRID_CONSTANT ConvProblem problem) {
  const int channel = (blockIdx.x * kNeighbourThreads + threadIdx.x) * ConvChannels<kType>::kCount;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (channel >= problem.channels()) return;
  ConvChannels<kType> own(problem, channel);
#pragma unroll 1
  for (int64_t task = blockIdx.y; task < problem.tasks(); task += gridDim.y) own.run(task);
}

// A warp takes a row, in rounds of 128 channels. All loads of the first round fly together.
__global__ void __launch_bounds__(kNeighbourThreads)
    gated_norm(const FK_GRID_CONSTANT NormProblem problem) {
  constexpr int kEach = 4, kRound = kEach * kWarpSize;
  const int64_t block = int64_t(blockIdx.y) * gridDim.x + blockIdx.x;
  const int64_t index = block * (kNeighbourThreads / kWarpSize) + warp_id();
  const NormProblem::Row row =
      FK_RARELY(problem.rows() >> 32) ? problem.row(index) : problem.row(uint32_t(index));
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (index >= problem.rows()) return;

  const auto fetch = [&](const Rows& rows, const char* data, int first) {
    Words<4 * kEach> bits;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int channel = first + i * kWarpSize + lane_id();
      bits.word[i] = load_float_bits_if(channel < problem.channels(), rows.layout.format,
                                        data + offset_of(channel, rows.layout.channel_stride));
    }
    return bits;
  };
  const auto squares_of = [&](const auto& bits) {
    float sum = 0;
#pragma unroll
    for (const uint32_t word : bits.word) {
      const float value = widened(problem.x.layout.format, word);
      sum += value * value;
    }
    return sum;
  };

  auto x = fetch(problem.x, row.x, 0), gate = fetch(problem.gate, row.gate, 0),
       weight = fetch(problem.weight, problem.weight.data, 0);
  float squares = 0;
#pragma unroll 1
  for (int first = kRound; FK_RARELY(first < problem.channels()); first += kRound)
    squares += squares_of(fetch(problem.x, row.x, first));
  const float factor = problem.normalizer(lanes_sum<1, kWarpSize>(squares + squares_of(x)));
#pragma unroll 1
  for (int first = 0;;) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int channel = first + i * kWarpSize + lane_id();
      const float value = problem.result(factor * widened(problem.x.layout.format, x.word[i]),
                                         widened(problem.weight.layout.format, weight.word[i]),
                                         widened(problem.gate.layout.format, gate.word[i]));
      if (channel < problem.channels()) problem.out.write(row.out, channel, value);
    }
    if ((first += kRound) >= problem.channels()) return;
    x = fetch(problem.x, row.x, first), gate = fetch(problem.gate, row.gate, first);
    weight = fetch(problem.weight, problem.weight.data, first);
  }
}

// The same for rows of up to 256 channels in aligned runs of four, in a fraction of the code.
__global__ void __launch_bounds__(kNeighbourThreads)
    gated_norm_quads(const FK_GRID_CONSTANT NormProblem problem) {
  constexpr int kRound = 4 * kWarpSize;
  const uint32_t index = blockIdx.x * (kNeighbourThreads / kWarpSize) + warp_id();
  const NormProblem::Row row = problem.row(fk::min(index, uint32_t(problem.rows()) - 1));
  const int first = 4 * lane_id();
  // The kernel before wrote only x.
  const auto prefetch = [&](const Rows& rows, const char* data) {
    prefetch_line_if(rows && 2 * first < problem.channels(),
                     data + 2 * first * rows.layout.channel_stride);
  };
  prefetch(problem.gate, row.gate);
  prefetch(problem.weight, problem.weight.data);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (index >= problem.rows()) return;

  PendingQuad x[2], gate[2], weight[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    x[i].fetch(problem.x.layout, row.x, first + i * kRound);
    gate[i].fetch(problem.gate.layout, row.gate, first + i * kRound);
    weight[i].fetch(problem.weight.layout, problem.weight.data, first + i * kRound);
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float value = x[i / 4].at(problem.x.layout.format, i % 4);
    squares += value * value;
  }
  const float mean = quick_divide(lanes_sum<1, kWarpSize>(squares), float(problem.channels()));
  const float factor = rsqrtf(mean + problem.epsilon);
#pragma unroll 1
  for (int done = 0; done < problem.channels(); done += kRound) {
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = problem.result(factor * x[0].at(problem.x.layout.format, i),
                                 weight[0].at(problem.weight.layout.format, i),
                                 gate[0].at(problem.gate.layout.format, i));
    }
    store_quad(problem.out.layout, row.out, done + first, values);
    x[0] = x[1], gate[0] = gate[1], weight[0] = weight[1];
  }
}

FK_GROUP(neighbours_simt) {
  return listed_variants<short_conv<Type::kNone>, short_conv<Type::kF16>, short_conv<Type::kBf16>,
                         gated_norm, gated_norm_quads, conv_step>();
}

}  // namespace fatattn::kernels
