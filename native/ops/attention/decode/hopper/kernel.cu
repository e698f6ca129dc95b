// Decode for the calls that engines make, on Hopper. Between a model's layers every cache is cold,
// the one for code too, so a small call is a chain of trips to memory. This kernel keeps that chain
// short: the pages, the keys, and one exchange among the blocks of a cluster. Whatever the first
// loads do not need is worked out while they are on their way.
#include "fatkernels/ptx/variants.h"
#include "ops/attention/decode/hopper/ending.cuh"
#include "ops/attention/decode/hopper/stages.cuh"
#include "ops/attention/decode/mma_engine.cuh"

namespace fatattn::kernels::hopper {

template <class Engine>
class Decoder {
 public:
  FK_DEVICE explicit Decoder(const HopperParams& params)
      : all_(params),
        params_(params.decode),
        problem_(params.decode.problem),
        ending_(params),
        rows_(ending_.rows()),
        block_(ending_.block()) {}

  // A share's first loads start before the one before it is finished.
  FK_DEVICE void run() {
    wait_for_previous_kernel();
    let_next_kernel_start();
    TileQueue queue(all_);
    Shares<Engine::kRows> shares(all_);
    Stages stages(all_);
    Share share = shares.dealt();
    RawVec8 query = load_own_query(share);
    bool has_share = uniform(share.rows) > 0;
    if (has_share) {
      queue.start(share, true);
      stages.start(share, queue);
    }
#pragma unroll 1
    for (;; __syncthreads()) {
      const bool has_result = uniform(has_share);
      if (has_result) {
        prepare(share, query);
        attend(queue, stages);
      }
      has_share = false;
      if (FK_RARELY(uniform(!shares.is_dealt()))) {
        share = shares.next(!has_result, block_.schedulers[fresh_warp_id()]);
        has_share = uniform(share.rows) > 0;
        query = load_own_query(share);
        if (has_share) {
          queue.start(share, false);
          stages.start(share, queue);
        }
      }
      if (has_result) ending_.finish();
      if (!uniform(has_share)) return;
    }
  }

 private:
  using Stages = hopper::Stages<Engine::kDim, Engine::kSpecialized>;
  static constexpr int kDim = Engine::kDim, kVec8s = kDim / kVec8;

  // Thread `index` takes vec8 index % kVec8s of row index / kVec8s.
  FK_DEVICE RawVec8 load_query(const Share& share, int index) const {
    const int row = index / kVec8s, vec8 = index % kVec8s;
    const auto [query, head] = share.row(params_.config, row);
    const bool is_real = row < share.rows && vec8 * kVec8 < problem_.dim();
    const char* at = problem_.q.at(share.request.index, share.request.first_query + query, head);
    return {problem_.q.layout, is_real ? at : nullptr, vec8};
  }

  FK_DEVICE RawVec8 load_own_query(const Share& share) const {
    return load_query(share, fresh_warp_id() * kWarpSize + fresh_lane_id());
  }

  FK_DEVICE void prepare(const Share& share, RawVec8 query) const {
    if (fresh_warp_id() == warp_count() - 1) describe(share);
    if (uniform(share.is_clustered)) announce_to_cluster();
    const int kv_head = Share::kv_head(params_.config);
#pragma unroll 1
    for (int first = fresh_warp_id() * kWarpSize; first < Engine::kRows * kVec8s;) {
      const int index = first + fresh_lane_id(), vec8 = index % kVec8s;
      const float restore = Engine::stage_query(params_, index / kVec8s, vec8, query);
      if (vec8 == 0)
        rows_[index / kVec8s].scale = restore * problem_.scale * problem_.k_scale.at(kv_head);
      first += blockDim.x;
      if (first >= Engine::kRows * kVec8s) break;
      query = load_query(share, first + fresh_lane_id());
    }
    __syncthreads();
    if (uniform(share.is_clustered)) wait_for_cluster();
  }

  FK_DEVICE void describe(const Share& share) const {
    const auto [query, head] = share.row(params_.config, fresh_lane_id());
    const Segment& segment = share.segment;
    float* record = params_.split.record(problem_, query, head);
    if (fresh_lane_id() < Engine::kRows) {
      DecodeRow& row = rows_[fresh_lane_id()];
      row.rules = RowRules(problem_, share.request, query, head, 0);
      row.rules.keys = {fk::max(row.rules.keys.begin, segment.keys.begin),
                        fk::min(row.rules.keys.end, segment.keys.end)};
      row.target = RowTarget(problem_, share.request, query, head, -kInfinity);
      row.record = record;
      row.v_scale = problem_.v_scale.uniform;
      if (FK_RARELY(params_.config.has_head_arrays)) {
        row.rules.slope = problem_.slopes.at(head, share.request.index);
        row.target.sink = problem_.sinks.at(head);
        row.v_scale = problem_.v_scale.at(Share::kv_head(params_.config));
      }
    }
    if (fresh_lane_id() == 0) ending_.expect(share, record);
    __syncwarp();
  }

  FK_DEVICE void attend(TileQueue& queue, Stages& stages) const {
    Engine engine(params_, rows_);
    ending_.open();
    // Without each uniform() here, the compiler loses its proof that warps stay together.
#pragma unroll 1
    for (;; __syncwarp()) {
      if (FK_RARELY(uniform(queue.is_drained() && queue.has_next_batch())))
        queue.take_next_batch(block_.share);
      stages.fill(queue);
      if (uniform(stages.are_empty() && !queue.has_next_batch())) break;
      const auto tile = stages.wait();
      if (FK_RARELY(uniform(!tile.ref))) continue;
      auto scores = engine.dot(tile);
      if (FK_RARELY(needs_rules(problem_, rows_, Engine::kRows, tile.ref))) {
        if (problem_.softcap != 0) engine.cap(scores);
        if (problem_.slopes.is_array()) engine.add_alibi(scores, tile.ref);
        if (tile.ref.needs_mask()) engine.add_mask(scores, tile.ref);
        engine.hide_unseen(scores, tile.ref);
      }
      engine.softmax(scores);
      engine.accumulate(scores, tile);
    }
    engine.publish(ending_.own_records(), block_.share.rows);
  }

  const HopperParams& all_;
  const DecodeParams& params_;
  const AttentionProblem& problem_;
  const Ending<Engine> ending_;
  DecodeRow* rows_;
  Block& block_;
};

template <class Engine>
__global__ void __launch_bounds__(Engine::kMaxThreads, 1)
    decode_hopper(const __grid_constant__ HopperParams params) {
  HopperParams known = params;
  auto& [problem, split, config] = known.decode;
  for_each_hopper_field(problem, Engine::kSpecialized,
                        [](auto& field, auto value) { field = value; });
  if (Engine::kSpecialized == Type::kNone) {
    __builtin_assume(is_block(problem.k.layout.format));
    __builtin_assume(is_block(problem.v.layout.format));
  }
  __builtin_assume(problem.value_dim() % kVec8 == 0);
  split.keeps_splits = false;
  split.spare_tiles = 0;
  config.query_terms = 1;
  Decoder<Engine>(known).run();
}

FK_GROUP(decode_mma_hopper) {
  return numbered_variants<std::extent_v<decltype(kHopperVariants)>>(
      [](auto index) { return decode_hopper<MmaEngine<kHopperVariants, index>>; });
}

}  // namespace fatattn::kernels::hopper
