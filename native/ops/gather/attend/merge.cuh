// Merges the records of units that were cut. Every part's block takes an equal share of its unit's
// strips, which are 128 channels of a row. Where there are few, several warps share a strip's
// records.
#pragma once

#include "ops/gather/attend/parts.cuh"

namespace fatattn::kernels::gather {

class Merger {
 public:
  static constexpr int kWarps = kGatherMergeThreads / kWarpSize;

  using Memory = float2[3][kGatherMergeThreads];  // a Partial for each thread

  // The whole block calls this.
  static FK_DEVICE void merge_share(const GatherParams& params, const GatherPart& part,
                                    Memory& memory) {
    const GatherProblem& problem = params.problem;
    const Divisor& row_strips = params.config.row_strips;
    const int parts = uniform(part.parts), index = own_gang(params) - part.first_gang;
    const int first_row = blockIdx.y * kGatherMergeRows, width = params.config.gang_size.value();
    const int strips = fk::clamp(part.rows - first_row, 0, kGatherMergeRows) * row_strips.value();
    const int share = int(float(strips - 1) * fast_reciprocal(float(parts)) + 1.001f);
    const int begin = uniform(index * share), end = uniform(fk::min(begin + share, strips));
    const int way_bits =
        uniform(fk::clamp(4 - bit_width(share - 1), 0, fk::max(bit_width(parts - 1) - 2, 0)));
    static_assert(kWarps == 1 << 4);
    const int ways = 1 << way_bits, way = warp_id() & (ways - 1);
    const int64_t gang_floats = params.record(width, 0, 0) - params.record(0, 0, 0);

#pragma unroll 1
    for (int base = begin; base < end; base += kWarps >> way_bits) {
      const int strip = base + (warp_id() >> way_bits),
                row = first_row + row_strips.quotient(strip);
      const int channel = 128 * row_strips.remainder(strip) + 4 * lane_id();
      const bool is_real = strip < end && channel < problem.value_dim();
      const float* later = params.record(blockIdx.x - index * width, kLaterPartSlot, row);
      const float* first = params.record(blockIdx.x - index * width, kFirstPartSlot, row);
      const RowTarget target = problem.target(part, row);
      Partial total;
#pragma unroll 1
      for (int done = 0; done < parts; done += kBatch * ways) {
        Partial batch[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int other = done + i * ways + way;
          if (is_real && other < parts)
            batch[i] = Partial::load(other ? later + other * gang_floats : first, channel,
                                     state_offset(problem.value_dim()));
        }
        total.add(batch, [](int) { return true; });
      }
      if (ways > 1) join_ways(total, way, ways, memory);
      if (!is_real || way > 0) continue;
      target.write(problem, total.state, channel, total.sums);
      if (FK_RARELY(problem.has_statistics) && channel == 0)
        problem.write_statistics(part, row, total.state);
    }
  }

 private:
  static constexpr int kBatch = 4;

  static FK_DEVICE void join_ways(Partial& total, int way, int ways, Memory& memory) {
    memory[0][threadIdx.x] = {total.state.reference, total.state.sum};
    memory[1][threadIdx.x] = {total.sums[0], total.sums[1]};
    memory[2][threadIdx.x] = {total.sums[2], total.sums[3]};
    __syncthreads();
    if (way == 0) {
      total = Partial::combine<kBatch>(0, 1, ways, [&](int other) {
        const int thread = threadIdx.x + other * kWarpSize;
        const float2 state = memory[0][thread], low = memory[1][thread], high = memory[2][thread];
        return Partial{{state.x, state.y}, {low.x, low.y, high.x, high.y}};
      });
    }
    __syncthreads();
  }
};

}  // namespace fatattn::kernels::gather
