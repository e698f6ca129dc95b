// Decode for the calls that engines make, on Hopper. Between a model's layers every cache is cold,
// the one for code too, so a small call is a chain of trips to memory. This kernel keeps that chain
// short: the pages, the keys, and one exchange among a request's blocks. Whatever the first
// loads do not need is worked out while they are on their way.
#include "fatkernels/ptx/variants.h"
#include "ops/attention/decode/hopper/early_fields.h"
#include "ops/attention/decode/hopper/ending.cuh"
#include "ops/attention/decode/hopper/stages.cuh"
#include "ops/attention/decode/mma_engine.cuh"

namespace fatattn::kernels::hopper {

template <class Engine>
class Decoder {
 public:
  FK_DEVICE explicit Decoder(const HopperParams& params)
      : all_(params),
        hopper_(params.hopper),
        params_(params.decode),
        problem_(params.decode.problem),
        ending_(params),
        rows_(ending_.rows()),
        block_(ending_.block()) {}

  // A share's first loads start before the one before it is finished.
  FK_DEVICE void run() {
    Stages stages(all_);
    wait_for_previous_kernel();
    let_next_kernel_start();
    TileQueue queue(all_);
    Shares<Engine::kRows> shares(all_);
    bool has_result = start_dealt(shares, queue, stages);
    if (uniform(!has_result && shares.is_dealt())) return;
#pragma unroll 1
    for (;;) {
      if (uniform(has_result)) attend(queue, stages);
      Share share{};
      if (FK_RARELY(uniform(!has_result || !block_.share.is_dealt))) {
        share = shares.next(!has_result, block_.schedulers[fresh_warp_id()]);
        if (uniform(share.rows) > 0) {
          queue.start(share);
          stages.aim(share.request.index);
          stages.start(share, queue);
        }
      }
      const Queries queries = load_queries(share, uniform(share.rows) > 0);
      if (uniform(has_result)) ending_.finish();
      has_result = uniform(share.rows) > 0;
      if (!has_result) return;
      __syncthreads();
      prepare(share, queries);
      __syncthreads();
    }
  }

 private:
  using Stages = hopper::Stages<Engine::kDim, Engine::kSpecialized>;
  static constexpr int kDim = Engine::kDim, kVec8s = kDim / kVec8;
  static constexpr int kAllVec8s = Engine::kRows * kVec8s;

  // A thread's next vec8s. Thread `index` takes vec8 index % kVec8s of row index / kVec8s.
  struct Queries {
    RawVec8 next[kAllVec8s > 128 ? 2 : 1];
  };

  // One warp runs about 400 instructions in a microsecond. So all that needs no length comes
  // before the wait for them, and all that the first keys do not need comes after they are asked
  // for, the mask included. False if the block has no share that was dealt.
  FK_DEVICE bool start_dealt(Shares<Engine::kRows>& shares, TileQueue& queue,
                             Stages& stages) const {
    const bool is_packed = bool(problem_.cu_seqlens_q), is_masked = bool(problem_.mask);
    Queries queries = load_queries(shares.likely(), !is_packed);
    stages.aim(blockIdx.z);
    const Share share = shares.dealt();
    if (FK_RARELY(uniform(share.rows) == 0)) return false;
    queue.start_dealt(share);
    if (is_packed) queries = load_queries(share, true);
    MaskScan scan;
    if (is_masked) scan = queue.scan_mask(share);
    stages.start(share, queue);
    prepare(share, queries);
    if (hopper_.meeting == Meeting::kCluster) announce_to_cluster();
    if (hopper_.meeting == Meeting::kMail) ending_.warm_mailbox();
    if (is_masked) {
      const MaskScan::Verdicts verdicts = scan.finish<8>(all_);
      queue.heed(verdicts);
      stages.heed(verdicts);
    }
    __syncthreads();
    return true;
  }

  FK_DEVICE RawVec8 load_query(const Share& share, uint32_t index) const {
    const int row = index / kVec8s, vec8 = index % kVec8s;
    const auto [query, head] = share.row(params_.config, row);
    const char* at = problem_.q.at(share.request.index, share.request.first_query + query, head);
    return RawVec8::aligned_if(row < share.rows && vec8 * kVec8 < problem_.dim(),
                               problem_.q.layout.format, at, vec8);
  }

  FK_DEVICE Queries load_queries(const Share& share, bool is_wanted) const {
    Queries queries;
    uint32_t index = fresh_thread_id();
#pragma unroll
    for (RawVec8& query : queries.next) {
      query.type = problem_.q.layout.format;
      if (is_wanted && uniform(index) < kAllVec8s) query = load_query(share, index);
      index += blockDim.x;
    }
    return queries;
  }

  // The first warps have the queries, so the last two describe the rows.
  FK_DEVICE void prepare(const Share& share, Queries queries) const {
    const int warp = fresh_warp_id(), kv_head = Share::kv_head(params_.config);
    if (warp == warp_count() - 1) describe_rules(share);
    if (warp == fk::max(warp_count() - 2, 0)) describe_targets(share);
    constexpr int kAhead = std::extent_v<decltype(queries.next)>;
#pragma unroll 1
    for (int first = warp * kWarpSize; first < kAllVec8s; first += blockDim.x) {
      const uint32_t index = first + fresh_lane_id(), vec8 = index % kVec8s;
      const RawVec8 query = queries.next[0];
      queries.next[0] = queries.next[kAhead - 1];
      if (FK_RARELY(first + kAhead * blockDim.x < kAllVec8s))
        queries.next[kAhead - 1] = load_query(share, index + kAhead * blockDim.x);
      const float restore = Engine::stage_query(params_, index / kVec8s, vec8, query);
      if (vec8 == 0)
        rows_[index / kVec8s].scale = restore * problem_.scale * problem_.k_scale.at(kv_head);
    }
  }

  FK_DEVICE void describe_rules(const Share& share) const {
    const auto [query, head] = share.row(params_.config, fresh_lane_id());
    const KeyRange<int32_t>& keys = share.segment.keys;
    RowRules rules(problem_, share.request, query, 0, 0);
    rules.keys = {fk::max(rules.keys.begin, keys.begin), fk::min(rules.keys.end, keys.end)};
    if (FK_RARELY(params_.config.has_head_arrays))
      rules.slope = problem_.slopes.at(head, share.request.index);
    if (fresh_lane_id() < Engine::kRows) rows_[fresh_lane_id()].rules = rules;
    __syncwarp();
  }

  FK_DEVICE void describe_targets(const Share& share) const {
    const auto [query, head] = share.row(params_.config, fresh_lane_id());
    float* record = params_.split.record(problem_, query, head);
    if (fresh_lane_id() < Engine::kRows) {
      DecodeRow& row = rows_[fresh_lane_id()];
      row.target = RowTarget(problem_, share.request, query, head, -kInfinity);
      row.record = record;
      row.v_scale = problem_.v_scale.uniform;
      if (FK_RARELY(params_.config.has_head_arrays)) {
        row.target.sink = problem_.sinks.at(head);
        row.v_scale = problem_.v_scale.at(Share::kv_head(params_.config));
      }
    }
    if (fresh_lane_id() == 0) ending_.expect(share, record);
    __syncwarp();
  }

  FK_DEVICE void take(Engine& engine, const typename Stages::Tile& tile) const {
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

  FK_DEVICE void attend(TileQueue& queue, Stages& stages) const {
    Engine engine(params_, rows_);
    ending_.open();
    // Without each uniform() here, the compiler loses its proof that warps stay together.
#pragma unroll 1
    while (!uniform(stages.are_empty() && queue.is_drained() && !queue.has_next_batch())) {
      const auto tile = stages.wait();
      if (!FK_RARELY(uniform(!tile.ref))) take(engine, tile);
      __syncwarp();
      if (FK_RARELY(uniform(queue.is_drained() && queue.has_next_batch())))
        queue.take_next_batch(block_.share);
      stages.fill(queue);
    }
    wait_for_copies<0>();  // of tiles that turned out to be hidden
    engine.publish(ending_.own_records(), block_.share.rows);
  }

  const HopperParams& all_;
  const HopperConfig& hopper_;
  const DecodeParams& params_;
  const AttentionProblem& problem_;
  const Ending<Engine> ending_;
  DecodeRow* rows_;
  Block& block_;
};

template <class Engine>
__global__ void __launch_bounds__(Engine::kMaxThreads, 1)
    decode_hopper(const __grid_constant__ PackedHopperParams params) {
  HopperParams known{params.hopper, params.decode};
  params.early.restore(known.decode);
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
