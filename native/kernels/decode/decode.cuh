// Decode: a copy with arithmetic attached. Each KV row is read once for the whole GQA group and all
// query tokens. Every warp runs its own softmax over its own tiles, and they are joined at the end.
//
// An Engine supplies the arithmetic for one tier; this file is everything else.
#pragma once

#include <iterator>
#include <utility>

#include "kernels/common/partial.cuh"
#include "kernels/decode/tile_ring.cuh"

namespace fatattn::kernels {

// A softmax reference moves only when a score passes it by this much, so that the outputs are
// rarely rescaled. Weights therefore reach e^3.
constexpr float kReferenceSlack = 3.0f;

// While the kernel before this one finishes, pulls this block's first tiles into L2. The lengths
// and pages read here may be stale; that can only waste the prefetch, since both are clamped.
FATATTN_DEVICE void warm_l2(const DecodeParams& params, const DecodeBlock& block) {
  const DecodeShape& shape = params.shape;
  const TileFeed feed(params, block);
  const RowFinder<UncachedLoad> finder(params, block);
  const int bytes = finder.is_k() ? shape.k.row_bytes : shape.v.row_bytes;
  constexpr int kLookups = 4;  // in flight together
#pragma unroll 1
  for (int first = 0; first < shape.prefetch_tiles; first += kLookups) {
    uint32_t pages[kLookups];
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      if (feed.peek(first + i) < feed.end_key()) pages[i] = finder.page(feed.peek(first + i));
    }
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      if (first + i >= shape.prefetch_tiles || feed.peek(first + i) >= feed.end_key()) return;
      prefetch_to_l2(finder.address(feed.peek(first + i), pages[i]), bytes);
    }
  }
}

template <class Engine>
FATATTN_DEVICE void stage_rows(const DecodeParams& params, const DecodeBlock& block, DecodeRow* rows) {
  const auto& [problem, split, shape] = params;
  char* queries = shared_at(shape.queries_offset);
  const SplitRequest& request = block.work.request;
  constexpr int kOctets = Engine::kDim / kOctet;
#pragma unroll 1
  for (int first = warp_id() * kWarpSize; first < Engine::kRows * kOctets; first += blockDim.x) {
    const int row = (first + lane_id()) / kOctets, octet = lane_id() % kOctets;
    const int query = block.query(shape, row), head = block.head(shape, row);
    Octet values{};
    if (row < block.rows) {
      const char* source = problem.q.at(request.index, request.first_query + query, head);
      values = read_float_octet(problem.q.layout, source, octet);
    }
    const float restore = Engine::stage_query(problem, queries, row, octet, values);
    if (octet == 0) {
      rows[row] = {RowRules(problem, request, query, head),
                   restore * problem.scale * problem.k_scale.at(block.kv_head)};
    }
  }
}

// Each warp has left a record per row in its region: kDim sums, then its SoftmaxState.
template <class Engine>
FATATTN_DEVICE void join_warps(const DecodeParams& params, const DecodeBlock& block) {
  const AttentionProblem& problem = params.problem;
  const DecodeShape& shape = params.shape;
  constexpr int kQuads = Engine::kDim / 4;
  const int rows = uniform(block.rows);
  const float factor = Engine::output_factor(problem) * problem.v_scale.at(block.kv_head);
#pragma unroll 1
  for (int first = warp_id() * kWarpSize; first < rows * kQuads; first += blockDim.x) {
    const int index = first + lane_id(), row = index / kQuads, channel = index % kQuads * 4;
    if (row >= rows || channel >= problem.value_dim()) continue;
    Partial total =
        Partial::join<8>(0, 1, blockDim.x / kWarpSize, channel, Engine::kDim, [&](int warp) {
          return reinterpret_cast<const float*>(shared_at(warp * shape.warp_bytes)) +
                 row * KeySplit::floats_per_record(Engine::kDim);
        });
    total.scale_sums(factor);
    total.write(problem, params.split, block.work.request, block.work.segment.slot,
                block.query(shape, row), block.head(shape, row), channel);
  }
}

// Tiles that start in this range are wholly visible to every row, with scores left as they are.
class PlainTiles {
 public:
  FATATTN_DEVICE PlainTiles(const AttentionProblem& problem, const DecodeRow& first,
                            const DecodeRow& last)
      : first_(uniform(last.rules.keys.begin)),
        last_(uniform(problem.adjusts_scores() ? -1 : first.rules.keys.end - kTileKeys)) {}

  FATATTN_DEVICE bool include(Ticket ticket) const {
    return !ticket.needs_mask() && ticket.first_key() >= first_ && ticket.first_key() <= last_;
  }

 private:
  int32_t first_, last_;
};

template <class Engine>
FATATTN_DEVICE void attend(const DecodeParams& params, const DecodeBlock& block, DecodeRow* rows) {
  const int region = warp_id() * params.shape.warp_bytes;
  TileRing<Engine::kDim, Engine::kTakesF32> ring(params, block, region);
  stage_rows<Engine>(params, block, rows);
  __syncthreads();

  Engine engine(params, rows);
  const PlainTiles plain(params.problem, rows[0], rows[Engine::kRows - 1]);
  for (Tile tile; ring.wait(tile); ring.release()) {
    auto scores = engine.dot(tile.k);
    if (!plain.include(tile.ticket)) engine.apply_rules(scores, tile.ticket);
    engine.softmax(scores);
    engine.accumulate(scores, tile);
  }

  __syncwarp();
  engine.publish(reinterpret_cast<float*>(shared_at(region)), block.rows);
  __syncthreads();
  join_warps<Engine>(params, block);
  __syncthreads();
}

template <class Engine>
__global__ void __launch_bounds__(Engine::kMaxThreads, 1)
    decode(const FATATTN_GRID_CONSTANT DecodeParams params) {
  auto* rows = reinterpret_cast<DecodeRow*>(shared_at(params.shape.rows_offset));
  auto& block = *reinterpret_cast<DecodeBlock*>(rows + Engine::kRows);
  static_assert(sizeof(DecodeBlock) <= kDecodeBlockBytes);

  constexpr bool kStartsEarly = kArch >= 90;
  if constexpr (kStartsEarly) {
    if (warp_id() == 0) block.advance<Engine::kRows, UncachedLoad>(params, true);
    __syncthreads();
    if (uniform(block.rows)) warm_l2(params, block);
    __syncthreads();
  }
  wait_for_previous_kernel();
  let_next_kernel_start();

  for (bool is_first = true;; is_first = false) {
    if (!kStartsEarly || !is_first || params.problem.has_varying_lengths()) {
      if (warp_id() == 0) block.advance<Engine::kRows, PlainLoad>(params, is_first);
      __syncthreads();
    }
    if (uniform(block.rows) == 0) return;
    attend<Engine>(params, block, rows);
  }
}

template <template <int> class Engine, int... kVariants>
const void* decode_kernel(int variant, std::integer_sequence<int, kVariants...>) {
  static const void* const kernels[] = {reinterpret_cast<const void*>(decode<Engine<kVariants>>)...};
  return kernels[variant];
}

}  // namespace fatattn::kernels
