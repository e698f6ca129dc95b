// The indexer's scores on any GPU, with a thread for each key; and the choice among any tier's.
#include "fatkernels/ptx/variants.h"
#include "ops/indexer/select/choose.cuh"

namespace fatattn::kernels {

using namespace indexer;

constexpr int kSimtHeads = 16;  // at a time

struct SimtQueries {
  alignas(16) float values[kIndexDim][kSimtHeads];
  float weights[kSimtHeads];

  FK_DEVICE void load(const IndexerProblem& problem, const ScorePart& part, int first_head) {
    static_assert(kScoreSimtThreads == kIndexDim);
#pragma unroll 4
    for (int i = 0; i < kSimtHeads; ++i) {
      const int head = fk::min(first_head + i, problem.heads - 1);
      const char* row = problem.q.at(part.request, part.first_token, head);
      values[threadIdx.x][i] =
          from_e4m3(row[offset_of(threadIdx.x, problem.q.layout.channel_stride)]);
      if (threadIdx.x == 0) {
        const float weight =
            load_as<float>(problem.weights.at(part.request, part.first_token, head));
        weights[i] = head == first_head + i ? weight : 0;
      }
    }
  }

  FK_DEVICE float weighted_sum(const char* key) const {
    float dots[kSimtHeads] = {}, sum = 0;
#pragma unroll 2
    for (int channel = 0; channel < kIndexDim; channel += 4) {
      const uint32_t word = load_as<uint32_t>(key + channel);
#pragma unroll
      for (int i = 0; i < 4 * kSimtHeads; ++i) {
        dots[i % kSimtHeads] += from_e4m3(uint8_t(word >> i / kSimtHeads * 8)) *
                                values[channel + i / kSimtHeads][i % kSimtHeads];
      }
    }
#pragma unroll
    for (int i = 0; i < kSimtHeads; ++i) sum += weights[i] * (dots[i] < 0 ? 0 : dots[i]);
    return sum;
  }
};

__global__ void __launch_bounds__(kScoreSimtThreads)
    indexer_simt(const FK_GRID_CONSTANT IndexerParams params) {
  __shared__ PieceQueue queue;
  __shared__ SimtQueries queries;
  const IndexerProblem& problem = params.problem;
  wait_for_previous_kernel();
  let_next_kernel_start();
  queue.for_each(params, [&](const ScorePart& part) {
#pragma unroll 1
    for (int first = part.begin; first < part.end; first += kScoreSimtThreads) {
      const int own = first + threadIdx.x, key = fk::min(own, part.end - 1);
      const LatentRow row = problem.key_row(problem.page_entry(part.request, key), key);
      float sum = 0;
#pragma unroll 1
      for (int head = 0; head < problem.heads; head += kSimtHeads) {
        __syncthreads();
        queries.load(problem, part, head);
        __syncthreads();
        sum += queries.weighted_sum(row.head);
      }
      if (own < round_up(part.end, 4))
        params.scores_of(part.first_row)[place_of_score(own)] =
            rank_of(sum * load_as<float>(row.tail));
    }
  });
}

// It starts only after the kernel before it has waited, and so may read lengths without waiting.
__global__ void __launch_bounds__(kChooseThreads, kArch >= 80 ? 2 : 1)
    indexer_choose(const FK_GRID_CONSTANT IndexerParams params) {
  __shared__ Chooser::Memory memory;
  const IndexerProblem& problem = params.problem;
  let_next_kernel_start();
  const int cluster = params.config.cluster, block = blockIdx.x & (cluster - 1);
  const int row = params.first_row + (blockIdx.x >> (bit_width(cluster) - 1));
  const IndexerProblem::Query query = problem.query(row);
  const int blocks =
      kArch >= 90
          ? uniform(fk::min(((query.seen - 1) >> (bit_width(params.config.span) - 1)) + 1, cluster))
          : 1;
  if (uniform(query.seen <= problem.top)) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int base = block * kChooseThreads; base < problem.top; base += cluster * kChooseThreads) {
      const int index = base + threadIdx.x;
      if (index < problem.top)
        problem.write(query, index, index < query.seen ? problem.slot_of(query, index) : -1);
    }
  } else if (block < blocks) {
    Chooser chooser(memory, params.scores_of(row), query.seen, block, blocks);
    wait_for_previous_kernel();
    chooser.choose(problem.top, [&](bool is_wanted, int index, int position) {
      store_if(is_wanted, problem.out.at(query.request, query.token, index),
               bit_cast<Words<4>>(problem.slot_of(query, position)));
    });
  }
}

FK_GROUP(indexer_simt) { return listed_variants<indexer_simt, indexer_choose>(); }

}  // namespace fatattn::kernels
