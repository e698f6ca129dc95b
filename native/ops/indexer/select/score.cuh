// Scores on tensor cores. A block keeps a part's queries in shared memory, and each warp takes its
// keys from there into registers, once for all of them.
//
// An Engine has kHeads in a chunk and kColumnBytes for each, and a type Keys. Its `stage` puts 16
// bytes of a column in place, and `start` and `finish` multiply the keys with the next chunk.
#pragma once

#include "common/lookahead.cuh"
#include "fatkernels/ptx/tile.cuh"
#include "ops/indexer/select/units.cuh"

namespace fatattn::kernels::indexer {

static_assert(sizeof(PieceQueue) <= 1024);

// One warp's tiles. A stage is free again as soon as its keys are in registers.
class KeyStream {
 public:
  FK_DEVICE KeyStream(const IndexerParams& params, const ScorePart& part, char* stages)
      : params_(params), part_(part), stages_(stages) {
    rows_.start(*this);
  }

  FK_DEVICE void fill_stages() {
#pragma unroll 1
    for (int tile = 0; tile < kScoreStages; ++tile) load(tile, tile);
  }

  FK_DEVICE int first_key(int tile) const {
    return part_.begin + (tile * warp_count() + warp_) * kScoreWarpKeys;
  }

  // In order. A lane gets the scale of key g, or in odd lanes g + 8.
  FK_DEVICE void take(int tile, Matrices (&keys)[4], float& scale) {
    wait_for_copies<kScoreStages - 1>();
    __syncwarp();
    char* data = stages_ + stage_ * kScoreStageBytes;
#pragma unroll
    for (int step = 0; step < 4; ++step)
      keys[step] = SharedTile<kScoreWarpKeys>{data}.a_operand(0, step);
    scale = load_as<float>(data + kScales + 4 * (fragment_row() + lane_id() % 2 * 8));
    __syncwarp();
    load(tile + kScoreStages, stage_);
    stage_ = stage_ + 1 == kScoreStages ? 0 : stage_ + 1;
  }

  // For the Lookahead. Keys past the end repeat the last.
  FK_DEVICE int32_t entry(int tile) const {
    return params_.problem.page_entry(part_.request, own_key(tile));
  }
  FK_DEVICE LatentRow row(int tile, int32_t page) const {
    return params_.problem.key_row(page, own_key(tile));
  }

 private:
  static constexpr int kScales = kScoreWarpKeys * kIndexDim;

  FK_DEVICE int own_key(int tile) const {
    return fk::min(first_key(tile) + lane_id() / 2, part_.end - 1);
  }

  FK_DEVICE void load(int tile, int stage) {
    if (first_key(tile) < part_.end) {
      rows_.prepare(tile, *this);
      const int lane = lane_id();
      const uint32_t data = shared_address(stages_) + stage * kScoreStageBytes;
      const uint64_t policy = params_.config.reads_once ? evict_first() : evict_normally();
#pragma unroll
      for (int key = lane / 8, i = 0; i < 4; key += 4, ++i) {
        gather_if<16>(true, true, (data + 128 * key + lane % 8 * 16) ^ key % 8 * 16,
                      rows_.head(tile, key) + lane % 8 * 16, policy);
      }
      gather_if<4>(lane < kScoreWarpKeys, true, data + kScales + 4 * lane, rows_.tail(tile, lane));
    }
    commit_copies();
  }

  const IndexerParams& params_;
  const ScorePart& part_;
  char* const stages_;
  const int warp_ = warp_id();
  int stage_ = 0;
  Lookahead<2> rows_;
};

template <class Engine>
class Scorer {
 public:
  static FK_DEVICE void run(const IndexerParams& params) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (warp_id() > 0) {
#pragma unroll
      for (const EarlyInput& input : params.config.early) input.prefetch();
    }
    reinterpret_cast<PieceQueue*>(shared_at(0))->for_each(params, [&](const ScorePart& part) {
      score(params, part);
    });
  }

 private:
  static constexpr int kHeads = Engine::kHeads, kChunkBytes = kHeads * Engine::kColumnBytes;
  using Dots = Accumulator[kHeads / 8];

  static FK_DEVICE char* queries_of(int chunk) {
    return shared_at(kScoreHeaderBytes + chunk * kChunkBytes);
  }
  // Halved, and ordered so that a lane reads four at a time.
  static FK_DEVICE float* weights_of(int chunk) {
    return reinterpret_cast<float*>(shared_at(1024)) + chunk * kHeads;
  }

  static FK_DEVICE void stage_queries(const IndexerParams& params, const ScorePart& part) {
    const IndexerProblem& problem = params.problem;
    const uint32_t query_columns = params.config.chunks * kHeads;
#pragma unroll 2
    for (uint32_t first = 4 * warp_id(); first < part.queries * query_columns;
         first += blockDim.x / 8) {
      const uint32_t column = first + lane_id() / 8;
      const int token = part.first_token + column / query_columns, head = column % query_columns;
      const bool is_real = head < problem.heads;
      const int own = column % kHeads, piece = threadIdx.x % 8;
      const float weight = __uint_as_float(
          load_if(is_real && piece == 0, problem.weights.at(part.request, token, head), 0u));
      Words<16> bytes{};
      if (is_real) bytes = load_as<Words<16>>(problem.q.at(part.request, token, head) + 16 * piece);
      Engine::stage({queries_of(column / kHeads)}, own, piece, bytes);
      if (piece == 0)
        weights_of(column / kHeads)[own / 16 * 16 + own % 8 / 2 * 4 + own / 8 % 2 * 2 + own % 2] =
            weight / 2;
    }
    Engine::finish_staging();
    __syncthreads();
  }

  // Adds a value to the other lane's, and keeps `upper`'s total if this lane has the bit.
  static FK_DEVICE float traded_sum(float lower, float upper, int bit) {
    const bool is_upper = threadIdx.x & bit;
    return (is_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, bit);
  }

  // Of half of a chunk's heads, for key g or in odd lanes g + 8. x + |x| keeps NaN, and leaves the
  // slower pipe alone.
  static FK_DEVICE float add_heads(const Dots& dots, const float4* own_weights) {
    float sums[4];
#pragma unroll
    for (int pair = 0; pair < kHeads / 16; ++pair) {
      const auto weights = bit_cast<Accumulator>(float4(own_weights[4 * pair]));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float x = dots[2 * pair + i / 4].value[i % 4],
                    weight = weights.value[i / 4 * 2 + i % 2];
        sums[i % 4] =
            pair == 0 && i < 4 ? (x + fabsf(x)) * weight : fmaf(x + fabsf(x), weight, sums[i % 4]);
      }
    }
    return traded_sum(sums[0] + sums[1], sums[2] + sums[3], 1);
  }

  static FK_DEVICE void score(const IndexerParams& params, const ScorePart& part) {
    const IndexerConfig& config = params.config;
    constexpr int kWarpBytes = kScoreStages * kScoreStageBytes;
    KeyStream stream(params, part,
                     queries_of(config.unit_queries * config.chunks) + warp_id() * kWarpBytes);
    stage_queries(params, part);  // behind the keys, they would wait for all of those
    stream.fill_stages();
    // Chunks go in pairs, which are two queries or one. Half of a quad stores for each query.
    const int chunks = part.queries * config.chunks, second = fragment_column() / 2;
    const int64_t step = config.chunks == 1 ? 2 * config.pitch : config.pitch;
    uint32_t* const own_scores = params.scores_of(part.first_row + second);
    // A warpgroup's four warps go on together.
#pragma unroll 1
    for (int tile = 0; (stream.first_key(tile) & -kScoreGrain) < part.end; ++tile) {
      Matrices raw[4];
      float scale;
      stream.take(tile, raw, scale);
      const typename Engine::Keys keys(raw);
      uint32_t* target =
          own_scores + place_of_score(stream.first_key(tile) + fragment_row() + lane_id() % 2 * 8);
      const auto store = [&](bool is_wanted, float sum) {
        store_if(is_wanted && stream.first_key(tile) < part.end, reinterpret_cast<char*>(target),
                 Words<4>{{rank_of(sum * scale)}});
      };
      const float4* weights = reinterpret_cast<const float4*>(weights_of(0)) + fragment_column();
      auto queries = Engine::first_chunk(queries_of(0));
      Dots dots[2];
#pragma unroll 1
      for (int left = chunks; left > 1; left -= 2, target += step, weights += kHeads / 2) {
        Engine::start(keys, queries, dots[0]);
        Engine::start(keys, queries, dots[1]);
        Engine::template finish<1>(dots[0]);
        const float lower = add_heads(dots[0], weights);
        Engine::template finish<0>(dots[1]);
        const float upper = add_heads(dots[1], weights + kHeads / 4);
        const bool are_two = config.chunks == 1;
        store(are_two || !second,
              traded_sum(are_two ? lower : lower + upper, are_two ? upper : lower + upper, 2));
      }
      if (chunks % 2 == 0) continue;
      Engine::start(keys, queries, dots[0]);
      Engine::template finish<0>(dots[0]);
      store(!second, lanes_sum<2, 4>(add_heads(dots[0], weights)));
    }
  }
};

}  // namespace fatattn::kernels::indexer
