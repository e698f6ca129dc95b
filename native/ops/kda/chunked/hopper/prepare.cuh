// A preparing warp: loads every n-th chunk, and finds all of it that does not depend on the state.
// Lane i has the scalars of token i.
#pragma once

#include "ops/kda/chunked/hopper/stage.cuh"
#include "ops/kda/chunked/inverse.cuh"
#include "ops/kda/quick_gates.cuh"

namespace fatattn::kernels::kda::hopper {

// It only keeps infinities out of the sums.
constexpr float kMostHalvings = 160;
// The sum of squares in diag(beta f^2) L past which keys count as parallel. Random ones give 1
// to 4.
constexpr float kParallelKeys = 6;

class Preparer {
 public:
  FK_DEVICE Preparer(const KdaTmaParams& params, const Work& work)
      : params_(params),
        problem_(params.common.problem),
        config_(params.common.config),
        work_(work),
        starts_(work.starts(problem_)) {}

  FK_DEVICE void run(int warp) {
    const int chunks = uniform(ceil_div(work_.segment.tokens, kTokens));
    const int warps = config_.preparing_warps;
    if (warp >= chunks) return;
    PipelineState place{warp};
    fetch(warp, place.stage);
    const float rate = problem_.gate_rate(work_.head), bias = problem_.gate_bias(work_.head, 0);
#pragma unroll 1
    for (int chunk = warp; chunk < chunks; chunk += warps) {
      const int tokens = work_.segment.tokens - chunk * kTokens, index = place.stage;
      Stage& stage = shared().stages[index];
      const Gates gates = activate(tokens, rate, bias);
      shared().landed[index].wait(place.phase);
      if (FK_RARELY(uniform(tokens) < kTokens)) clear_past(tokens, stage);
      const Products products = multiply(stage);
      place.advance(kStages, warps);
      const auto fetch_next = [&] {
        if (chunk + warps >= chunks) return;
        shared().prepared.wait_until_empty(place);
        fetch(chunk + warps, place.stage);
      };
      // With more warps, the next stage is not free that soon.
      const bool fetches_early = 2 * warps <= kStages + 1;
      if (fetches_early) fetch_next();
      finish(gates, products, stage, shared().factors[index]);
      fence_async_access();
      shared().prepared.full[index].arrive();
      if (!fetches_early) fetch_next();
    }
  }

 private:
  struct Gates {
    float halvings;  // c, to base two
    float beta;
  };

  // By 16 rows, and by 8 columns up to the diagonal.
  struct Products {
    Accumulator keys[2][4], queries[2][4], query_squares[4];
  };

  FK_DEVICE bool has_output() const { return config_.map_blocks == 0; }

  FK_DEVICE void fetch(int chunk, int index) {
    const int first = chunk * kTokens;
    if (is_elected()) {
      Stage& stage = shared().stages[index];
      Barrier& landed = shared().landed[index];
      const int value_slabs = work_.is_map ? 0 : config_.value_tiles;
      const int key_head = work_.head / problem_.group;
      arrive_expecting(landed, (2 + 2 * has_output() + value_slabs) * Tile::kSlabBytes);
      const auto copy = [&](char* slab, const TensorMap& map, int channel, int head) {
        copy_box(slab, &map, channel, work_.segment.first + first, head, work_.segment.outer,
                 landed);
      };
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        copy(stage.keys[i], params_.keys, 64 * i, key_head);
        if (has_output()) copy(stage.queries[i], params_.queries, 64 * i, key_head);
        if (i < value_slabs)
          copy(stage.values[i], params_.values, work_.first_row + 64 * i, work_.head);
      }
    }
    __syncwarp();
    const auto own = [&](const char* start, const Rows& rows) {
      return work_.row(start, rows.token_stride, first + lane_id());
    };
    gate_.fetch(problem_.g.layout.format, own(starts_.gates, problem_.g));
    beta_.fetch(problem_.beta.layout.format, own(starts_.betas, problem_.beta));
  }

  // Tokens past the end leave the state as it is.
  FK_DEVICE Gates activate(int tokens, float rate, float bias) const {
    const float own =
        kLog2e * quick_log_decay(problem_, gate_.value(problem_.g.layout.format) + bias, rate);
    const float beta = quick_strength(problem_, beta_.value(problem_.beta.layout.format));
    const bool is_real = lane_id() < tokens;
    return {
        lanes_prefix_sum(pick_if(is_real, pick_if(own < -kMostHalvings, -kMostHalvings, own), 0)),
        pick_if(is_real, beta, 0)};
  }

  // Those rows are another sequence's, and may hold anything.
  static FK_DEVICE void clear_past(int tokens, Stage& stage) {
#pragma unroll 1
    for (int i = 0; i < 6 * 8; ++i) {
      store_shared_if(lane_id() >= tokens, Tile{stage.keys[0]}.at(lane_id(), i % 8, i / 8),
                      Words<16>{});
    }
    __syncwarp();
  }

  FK_DEVICE Products multiply(Stage& stage) const {
    if (!has_output()) return multiply<false, false>(stage);
    return problem_.normalizes ? multiply<true, true>(stage) : multiply<true, false>(stage);
  }

  template <bool kHasOutput, bool kNormalizes>
  static FK_DEVICE Products multiply(Stage& stage) {
    Products sums{};
    const int lane = fresh_lane_id();
    const Tile keys{stage.keys[0], lane}, queries{stage.queries[0], lane};
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      Matrices columns[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        columns[i] = keys.b_operands_by_rows(i, step);
        const Matrices own_keys = keys.a_operand(i, step);
        Matrices own_queries;
        if (kHasOutput) own_queries = queries.a_operand(i, step);
#pragma unroll
        for (int j = 0; j <= i; ++j) {
          mma_wide<true>(sums.keys[i] + 2 * j, own_keys, columns[j]);
          if (kHasOutput) mma_wide<true>(sums.queries[i] + 2 * j, own_queries, columns[j]);
        }
        if (kNormalizes)
          mma_wide<true>(sums.query_squares + 2 * i, own_queries,
                         queries.b_operands_by_rows(i, step));
      }
    }
    return sums;
  }

  static FK_DEVICE Block block_of(const Accumulator& sums, int i) {
    return i % 2 ? lower_block(sums) : upper_block(sums);
  }

  // 1 / |x| for this lane's token. `on_diagonal(i)` is the accumulator that holds block (i, i).
  template <class OnDiagonal>
  FK_DEVICE float normalizer(OnDiagonal on_diagonal) const {
    const int row = lane_id() % 8;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Block block = block_of(on_diagonal(i), i);
      const float found =
          __shfl_sync(kAllLanes, fragment_row() % 2 ? block.y : block.x, 4 * row + row / 2);
      squares = pick_if(lane_id() / 8 == i, found, squares);
    }
    return pick_if(problem_.normalizes, fast_rsqrt(squares + kNormEpsilon), 1);
  }

  // A lane's place in an 8 x 8 block, found anew so that no offset stays in registers.
  struct Place {
    int lane = fresh_lane_id();

    FK_DEVICE float of_row(float value, int i) const {
      return __shfl_sync(kAllLanes, value, 8 * i + lane / 4);
    }

    FK_DEVICE Block of_columns(float value, int j) const {
      const int first = 8 * j + lane % 4 * 2;
      return {__shfl_sync(kAllLanes, value, first), __shfl_sync(kAllLanes, value, first + 1)};
    }

    FK_DEVICE void put(char* slab, int i, int j, Block block) const {
      store_as(Tile{slab}.at(lane / 4, 2 * j) + i * 1024 + lane % 4 * 4, block.x);
      store_as(Tile{slab}.at(lane / 4, 2 * j + 1) + i * 1024 + lane % 4 * 4, block.y);
    }
  };

  FK_DEVICE void finish(Gates gates, const Products& sums, Stage& stage, Factors& factors) const {
    const float key_factor = normalizer([&](int i) { return sums.keys[i / 2][i]; });
    const float out_scale =
        problem_.scale * normalizer([&](int i) { return sums.query_squares[i]; });
    const float last = __shfl_sync(kAllLanes, gates.halvings, kTokens - 1);
    const float since_start = fast_exp2(gates.halvings);
    const Place here;
    const int place = Factors::place(here.lane);
    factors.recalling[place] = key_factor * since_start;
    factors.reading[place] = out_scale * since_start;
    factors.writing[place] = fast_exp2(last - gates.halvings);

    // Each of T and A brings a second kTf32Unbias, for what it multiplies.
    const float writing = gates.beta * key_factor * kTf32Unbias;
    Block columns[4];
    LongTriangle lower;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      columns[i] = here.of_columns(gates.halvings, i);
      const float own = here.of_row(gates.halvings, i),
                  strength = here.of_row(writing * key_factor, i);
      const float scale = here.of_row(out_scale * (kTf32Unbias * kTf32Unbias), i);
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        const Block decay{fast_exp2(own - columns[j].x), fast_exp2(own - columns[j].y)};
        Block pairs = block_of(sums.keys[i / 2][j], i) * decay * strength;
        Block scores = block_of(sums.queries[i / 2][j], i) * decay * scale;
        if (i == j) {
          pairs = only(pairs, [](int row, int column) { return column < row; });
          scores = only(scores, [](int row, int column) { return column <= row; });
        }
        lower.at[i][j] = pairs;
        squares = fmaf(pairs.x, pairs.x, fmaf(pairs.y, pairs.y, squares));
        here.put(stage.attending, i, j, scores);
      }
    }
    const LongTriangle inverse = inverse_of_identity_plus(lower);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Block strengths = here.of_columns(writing, j);
#pragma unroll
      for (int i = j; i < 4; ++i) here.put(stage.updating, i, j, inverse.at[i][j] * strengths);
    }
    const uint32_t total = lanes_total(uint32_t(fminf(squares, kParallelKeys) * 1024));
    if (lane_id() == kTokens - 1) {
      factors.decay = since_start;
      factors.has_parallel_keys = total >= uint32_t(kParallelKeys * 1024);
    }
  }

  const KdaTmaParams& params_;
  const KdaProblem& problem_;
  const KdaConfig& config_;
  const Work& work_;
  const Starts starts_;
  PendingFloat gate_, beta_;  // of the chunk that was fetched last
};

}  // namespace fatattn::kernels::kda::hopper
