// Tiled online-softmax attention in plain fp32 CUDA. It takes every valid problem, and fits two
// blocks in Turing's 64 KB of shared memory.
//
// A block owns 64 rows of one KV head (row r is query r / G, head r % G of the group) and walks
// 64 keys at a time. Thread (y, x) of 16 x 16 holds rows 4y..4y+3, keys x + 16j, and of each 64
// output channels those from 4x to 4x+3.
#include "fatkernels/ptx/grid.cuh"
#include "fatkernels/ptx/variants.h"
#include "ops/attention/common/combiner.cuh"
#include "ops/attention/prefill/simt_params.h"

namespace fatattn::kernels {

using PrefillSimtParams = AttentionParams<PrefillSimtConfig>;

constexpr int kKeys = 64;
constexpr int kDotChannels = 32;    // of Q and K staged at a time
constexpr int kValueKeys = 32;      // of V staged at a time
constexpr int kValueChannels = 64;  // likewise

struct PrefillSimtShared {
  // Four floats of padding keep 16-byte reads of neighbouring rows on different banks.
  union {
    struct {
      float q[kPrefillSimtRows][kDotChannels + 4];
      float k[kKeys][kDotChannels + 4];
    } dot;
    float weights[kPrefillSimtRows][kKeys + 4];
  };
  float v[kValueKeys][kValueChannels];
  RowRules<int64_t> rules[kPrefillSimtRows];
  const char *query_rows[2][kPrefillSimtRows], *key_rows[2][kKeys];  // the second are the rope's
  Combiner combiner;
};

using Patch = float[4][4];

FK_DEVICE float4 quad_at(const float* shared) { return *reinterpret_cast<const float4*>(shared); }

// One copy of the code for all formats. A null row stages zeros: 0 x NaN would be NaN.
__device__ __noinline__ void stage_vec8(float* shared, RowLayout layout, const char* row,
                                        int index) {
  const auto [x] = row ? read_vec8(layout, row, index) : Vec8{};
  reinterpret_cast<float4*>(shared)[0] = {x[0], x[1], x[2], x[3]};
  reinterpret_cast<float4*>(shared)[1] = {x[4], x[5], x[6], x[7]};
}

struct PrefillSimtBlock {
  Request<int64_t> request;
  int64_t first_row, rows;
  KeyRange<int64_t> keys;
  Segment segment;
  int kv_head, value_block;

  // False if the block has nothing to do.
  FK_DEVICE bool find(const PrefillSimtParams& params, int64_t index) {
    const auto& [problem, split, config] = params;
    const auto take = [&index](int64_t count) {
      const int64_t digit = index % count;
      index /= count;
      return digit;
    };
    value_block = int(take(config.value_blocks));
    kv_head = int(take(problem.kv_heads));
    const int part = int(take(split.parts.value()));
    const int64_t row_block = config.row_blocks - 1 - index;  // the longest causal rows go first

    if (config.row_blocks_per_request) {
      request = problem.request(row_block / config.row_blocks_per_request);
      first_row = row_block % config.row_blocks_per_request * kPrefillSimtRows;
    } else {
      // Each request starts one spare block after where its packed rows would put it.
      const auto first_block = [&params](int64_t of) {
        return params.problem.request(of).first_query * params.problem.group / kPrefillSimtRows +
               of;
      };
      int64_t low = 0;
      for (int64_t high = problem.batch; high - low > 1;) {
        const int64_t middle = (low + high) / 2;
        (first_block(middle) <= row_block ? low : high) = middle;
      }
      request = problem.request(low);
      first_row = (row_block - first_block(low)) * kPrefillSimtRows;
    }
    rows = fk::min<int64_t>(request.queries * problem.group - first_row, kPrefillSimtRows);
    if (!split.serves(request) || first_row < 0 || rows <= 0) return false;

    keys =
        problem.visible(request, first_row / problem.group, (first_row + rows - 1) / problem.group);
    segment.slots.count = 1;
    if (split.parts.value() == 1 || split.is_overlong(request)) return part == 0;

    const SplitRequest narrow = problem.request(int32_t(request.index));
    if (!split.split_kv_segment(narrow, Tiles(problem, narrow), part, segment)) return false;
    keys = {fk::max<int64_t>(keys.begin, segment.keys.begin),
            fk::min<int64_t>(keys.end, segment.keys.end)};
    return true;
  }

  // Rows past the end repeat the last one, and are never written.
  FK_DEVICE int64_t query(const AttentionProblem& problem, int row) const {
    return (first_row + fk::min<int64_t>(row, rows - 1)) / problem.group;
  }
  FK_DEVICE int head(const AttentionProblem& problem, int row) const {
    return kv_head * problem.group +
           int((first_row + fk::min<int64_t>(row, rows - 1)) % problem.group);
  }

  FK_DEVICE Destination destination(const AttentionProblem& problem, const KeySplit& split,
                                    int row) const {
    const int64_t own_query = query(problem, row);
    const int own_head = head(problem, row);
    return {split.record(problem, int32_t(own_query), own_head),
            RowTarget(problem, request, own_query, own_head, problem.sinks.at(own_head))};
  }
};

template <int kValueDim>
class PrefillSimtTile {
 public:
  static constexpr int kChunks = kValueDim / kValueChannels;

  FK_DEVICE PrefillSimtTile(const AttentionProblem& problem, const PrefillSimtBlock& block,
                            PrefillSimtShared& shared)
      : problem_(problem), block_(block), shared_(shared) {
    const int row = threadIdx.x / 4;
    const int64_t query = block.query(problem, row);
    const int head = block.head(problem, row);
    if (threadIdx.x % 4 != 0) return;
    for (int part = 0; part < 2; ++part) {
      shared.query_rows[part][row] =
          (part ? problem.q_rope : problem.q)
              .at(block.request.index, block.request.first_query + query, head);
    }
    shared.rules[row] =
        RowRules(problem, block.request, query, head, problem.slopes.at(head, block.request.index));
  }

  // MLA's rope channels, if they come apart, follow the others.
  FK_DEVICE void dot(Patch& scores, int64_t first_key) {
    const int row = threadIdx.x / 4, vec8 = threadIdx.x % 4;
    if (vec8 <= bool(problem_.k_rope))
      shared_.key_rows[vec8][row] = cache_row(vec8 ? problem_.k_rope : problem_.k, first_key + row);
    const int first_rope = round_up(problem_.dim(), kDotChannels);
    for (int channel = 0; channel < first_rope + problem_.rope_dim(); channel += kDotChannels) {
      __syncthreads();
      const bool is_rope = channel >= first_rope;
      const int index = (channel - (is_rope ? first_rope : 0)) / kVec8 + vec8;
      stage_vec8(&shared_.dot.k[row][vec8 * kVec8], (is_rope ? problem_.k_rope : problem_.k).layout,
                 shared_.key_rows[is_rope][row], index);
      stage_vec8(&shared_.dot.q[row][vec8 * kVec8], (is_rope ? problem_.q_rope : problem_.q).layout,
                 shared_.query_rows[is_rope][row], index);
      __syncthreads();
      if (!warp_has_rows()) continue;
      Patch sums = {};  // one chain over 576 channels would miss fp32's bound
#pragma unroll 1
      for (int c = 0; c < kDotChannels; c += 4) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float4 k = quad_at(&shared_.dot.k[x() + 16 * j][c]);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float4 q = quad_at(&shared_.dot.q[4 * y() + i][c]);
            sums[i][j] = fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, sums[i][j]))));
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) scores[i / 4][i % 4] += sums[i / 4][i % 4];
    }
  }

  FK_DEVICE void apply_rules(Patch& scores, int64_t first_key, float scale) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& rules = shared_.rules[4 * y() + i];
      const bool is_plain = !problem_.mask && !problem_.adjusts_scores() &&
                            first_key >= rules.keys.begin &&
                            first_key + kKeys <= fk::min(rules.keys.end, block_.keys.end);
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[i][j] = rounded_product(scores[i][j], scale);
      if (is_plain) continue;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int64_t key = first_key + x() + 16 * j;
        scores[i][j] = key < block_.keys.end
                           ? rules.apply(problem_, scores[i][j], key, bool(problem_.mask))
                           : -kInfinity;
      }
    }
  }

  // Publishes the tile's weights, and gives the factor that earlier sums must shrink by.
  FK_DEVICE void softmax(const Patch& scores, float (&shrink)[4]) {
    __syncthreads();  // the weights take the place of Q and K
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float own = fmaxf(fmaxf(scores[i][0], scores[i][1]), fmaxf(scores[i][2], scores[i][3]));
      const float top = fmaxf(state_[i].reference, lanes_max<1, 16>(own));
      shrink[i] = fast_exp(state_[i].reference - top);
      float sum = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sum += shared_.weights[4 * y() + i][x() + 16 * j] = fast_exp(scores[i][j] - top);
      }
      state_[i] = {top, fmaf(state_[i].sum, shrink[i], sum)};
    }
  }

  // A tile is summed on its own before it joins the total, which keeps long rows accurate.
  FK_DEVICE void accumulate(const float (&shrink)[4], int64_t first_key) {
    const int row = threadIdx.x / 8, vec8 = threadIdx.x % 8;
    const char* early_row = cache_row(problem_.v, first_key + row);
    const char* late_row = cache_row(problem_.v, first_key + kValueKeys + row);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (first_channel(chunk) >= problem_.value_dim()) break;
      Patch sums = {};
#pragma unroll 1
      for (int key = 0; key < kKeys; key += kValueKeys) {
        __syncthreads();
        stage_vec8(&shared_.v[row][vec8 * kVec8], problem_.v.layout, key ? late_row : early_row,
                   first_channel(chunk) / kVec8 + vec8);
        __syncthreads();
        if (warp_has_rows()) weigh_values(sums, key);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          output_[chunk][i][c] = fmaf(output_[chunk][i][c], shrink[i], sums[i][c]);
        }
      }
    }
  }

  FK_DEVICE void write(const KeySplit& split) const {
    const float v_scale = problem_.v_scale.at(block_.kv_head);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 4 * y() + i;
      const SoftmaxState state{state_[i].reference, lanes_sum<1, 16>(state_[i].sum)};
      const auto [record, target] = block_.destination(problem_, split, row);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int channel = first_channel(chunk) + 4 * x();
        if (row >= block_.rows || channel >= problem_.value_dim()) continue;
        const float* sums = output_[chunk][i];
        Partial partial{state, {sums[0], sums[1], sums[2], sums[3]}};
        partial.scale_sums(v_scale);
        partial.store(problem_, split, block_.segment, record, target, channel);
      }
    }
  }

 private:
  static FK_DEVICE int x() { return threadIdx.x % 16; }
  static FK_DEVICE int y() { return threadIdx.x / 16; }
  FK_DEVICE bool warp_has_rows() const { return threadIdx.x / kWarpSize * 8 < block_.rows; }
  FK_DEVICE int first_channel(int chunk) const {
    return block_.value_block * kValueDim + chunk * kValueChannels;
  }

  FK_DEVICE const char* cache_row(const Rows& cache, int64_t key) const {
    if (key >= block_.keys.end) return nullptr;
    return problem_.cache_row(cache, block_.request, key, block_.kv_head);
  }

  FK_DEVICE void weigh_values(Patch& sums, int first_weight) const {
#pragma unroll 2
    for (int key = 0; key < kValueKeys; key += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 quad = quad_at(&shared_.weights[4 * y() + i][first_weight + key]);
        const float weights[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float4 v = quad_at(&shared_.v[key + j][4 * x()]);
          sums[i][0] = fmaf(weights[j], v.x, sums[i][0]);
          sums[i][1] = fmaf(weights[j], v.y, sums[i][1]);
          sums[i][2] = fmaf(weights[j], v.z, sums[i][2]);
          sums[i][3] = fmaf(weights[j], v.w, sums[i][3]);
        }
      }
    }
  }

  const AttentionProblem& problem_;
  const PrefillSimtBlock& block_;
  PrefillSimtShared& shared_;
  SoftmaxState state_[4];  // each thread sums only its own keys until the end
  Patch output_[kChunks] = {};
};

// Two blocks where that fits in registers without spilling.
template <int kValueDim>
__global__ void __launch_bounds__(kPrefillSimtThreads,
                                  kValueDim <= (kArch < 100 ? 128 : 64) ? 2 : 1)
    prefill_simt(const FK_GRID_CONSTANT PrefillSimtParams params) {
  __shared__ alignas(16) PrefillSimtShared shared;
  __shared__ PrefillSimtBlock block;
  __shared__ bool has_work;
  const AttentionProblem& problem = params.problem;
  const KeySplit& split = params.split;
  const PrefillSimtConfig& config = params.config;
  wait_for_previous_kernel();
  let_next_kernel_start();

  // The second grid axis carries what does not fit in the first.
  const int64_t index = int64_t(blockIdx.y) * gridDim.x + blockIdx.x;
  if (threadIdx.x == 0) {
    has_work =
        index < config.row_blocks * split.parts.value() * problem.kv_heads * config.value_blocks &&
        block.find(params, index);
  }
  __syncthreads();
  if (!has_work) return;

  PrefillSimtTile<kValueDim> tile(problem, block, shared);
  const float scale = problem.scale * problem.k_scale.at(block.kv_head);
  for (int64_t key = block.keys.begin; key < block.keys.end; key += kKeys) {
    Patch scores = {};
    float shrink[4];
    tile.dot(scores, key);
    tile.apply_rules(scores, key, scale);
    tile.softmax(scores, shrink);
    tile.accumulate(shrink, key);
  }
  tile.write(split);
  if (block.segment.slots.count == 1) return;

  const auto destination = [&](int row) { return block.destination(problem, split, row); };
  Combiner& combiner = shared.combiner;
  if (threadIdx.x == 0) {
    combiner = Combiner(problem, split, block.segment.slots, destination(0).record,
                        block.segment.part * config.value_blocks + block.value_block,
                        block.segment.slots.count * config.value_blocks, int(block.rows));
    combiner.open(combiner.peek());
  }
  combiner.combine(problem, split, block.segment.slots, destination);
}

FK_GROUP(prefill_simt) {
  return numbered_variants<std::extent_v<decltype(kPrefillSimtValueDims)>>(
      [](auto index) { return prefill_simt<kPrefillSimtValueDims[index]>; });
}

}  // namespace fatattn::kernels
