// Decode: a copy with arithmetic attached. Each KV row is read once for the whole GQA group and all
// query tokens. Every warp runs its own softmax over its own tiles, and they are combined at the
// end.
//
// A small call is all latency, at about 300 instructions a microsecond. So from sm_90 a block plans
// its work while the kernel before it still runs, from lengths and pages that may yet change.
// It reads them again beside its first real loads, and starts over if they did.
//
// An Engine supplies the arithmetic for one tier; this file is everything else.
#pragma once

#include "common/raw_vec8.cuh"
#include "fatkernels/ptx/variants.h"
#include "ops/attention/common/combiner.cuh"
#include "ops/attention/common/records.cuh"
#include "ops/attention/decode/holding_pipeline.cuh"

namespace fatattn::kernels {

template <class Engine>
class Decoder {
 public:
  FK_DEVICE explicit Decoder(const DecodeParams& params)
      : params_(params),
        problem_(params.problem),
        rows_(reinterpret_cast<DecodeRow*>(shared_at(params.config.rows_offset))),
        block_(*reinterpret_cast<DecodeBlock*>(rows_ + Engine::kRows)) {
    static_assert(sizeof(DecodeBlock) <= kDecodeBlockBytes);
  }

  FK_DEVICE void run() {
    const bool is_cached = params_.config.caches_requests;
    bool is_early = kArch >= 90 && !problem_.mask && (is_cached || !problem_.has_varying_lengths());
    if (!is_early) wait_then_let_next_start();
    if (is_cached) {
      update_cached_requests<UncachedLoad>(problem_, block_.cached_requests());
      __syncthreads();
    }
    for (bool from_start = true;; is_early = false) {
      if (warp_id() == 0) block_.template advance<Engine::kRows>(params_, from_start);
      __syncthreads();
      if (FK_RARELY(uniform(block_.rows) == 0)) {
        if (!is_early) return;
        wait_then_let_next_start();
        from_start = sync_and_any(
            is_cached && update_cached_requests<PlainLoad>(problem_, block_.cached_requests()));
        if (!from_start) return;
      } else {
        from_start = !attend(is_early);
        if (!from_start && !uniform(block_.scheduler.has_more(problem_))) return;
        __syncthreads();
      }
    }
  }

 private:
  using Pipeline =
      std::conditional_t<(kArch < 80 && Engine::kSpecialized != Type::kNone),
                         HoldingPipeline<element_bytes(Engine::kSpecialized) * Engine::kDim>,
                         TilePipeline<Engine::kRowBytes>>;
  static constexpr int kVec8s = Engine::kDim / kVec8;

  static FK_DEVICE void wait_then_let_next_start() {
    wait_for_previous_kernel();
    let_next_kernel_start();
  }

  static FK_DEVICE bool is_last_warp() { return warp_id() == warp_count() - 1; }

  // What the main loop and the ending need. One warp does this while the others start loading.
  FK_DEVICE void describe_rows() const {
    const SplitRequest& request = block_.work.request;
    const Segment& segment = block_.work.segment;
    const int query = block_.query(params_.config, lane_id());
    const int head = block_.head(params_.config, lane_id());
    float* record = params_.split.record(problem_, query, head);
    if (lane_id() < Engine::kRows) {
      DecodeRow& row = rows_[lane_id()];
      row.rules = RowRules(problem_, request, query, head, 0);
      row.target = RowTarget(problem_, request, query, head, -kInfinity);
      row.record = record;
      row.v_scale = problem_.v_scale.uniform;
    }
    if (lane_id() == 0) {
      block_.combiner = Combiner(problem_, params_.split, segment.slots, record, segment.part,
                                 segment.slots.count, block_.rows);
    }
  }

  FK_DEVICE void load_head_values() const {
    if (lane_id() >= Engine::kRows) return;
    const int head = block_.head(params_.config, lane_id());
    DecodeRow& row = rows_[lane_id()];
    row.rules.slope = problem_.slopes.at(head, block_.work.request.index);
    row.target.sink = problem_.sinks.at(head);
    row.v_scale = problem_.v_scale.at(block_.kv_head);
  }

  // Thread `index` takes vec8 index % kVec8s of row index / kVec8s.
  FK_DEVICE const char* query_row(int index) const {
    const SplitRequest& request = block_.work.request;
    const int row = index / kVec8s;
    if (row >= block_.rows || index % kVec8s * kVec8 >= problem_.dim()) return nullptr;
    return problem_.q.at(request.index, request.first_query + block_.query(params_.config, row),
                         block_.head(params_.config, row));
  }

  FK_DEVICE void stage_queries(RawVec8 query) const {
    int first = warp_id() * kWarpSize;
    if (first >= Engine::kRows * kVec8s) return;
#pragma unroll 1
    for (;;) {
      const int index = first + lane_id(), vec8 = index % kVec8s;
      const float restore = Engine::stage_query(params_, index / kVec8s, vec8, query);
      if (vec8 == 0)
        rows_[index / kVec8s].scale =
            restore * problem_.scale * problem_.k_scale.at(block_.kv_head);
      first += blockDim.x;
      if (first >= Engine::kRows * kVec8s) return;
      query = {problem_.q.layout, query_row(first + lane_id()), vec8};
    }
  }

  // Each busy warp has left its records in its region.
  FK_DEVICE void combine_warps(int warps) const {
    constexpr int kQuads = Engine::kDim / 4;
    const int rows = uniform(block_.rows);
    const bool is_one_of_runs = uniform(block_.work.follows_run | block_.work.precedes_run);
#pragma unroll 1
    for (int first = warp_id() * kWarpSize; first < rows * kQuads; first += blockDim.x) {
      const int index = first + lane_id(), channel = index % kQuads * 4;
      const int row = fk::min(index / kQuads, rows - 1);
      Partial total =
          merged_records<Engine::kDim>({0, params_.config.warp_bytes, warps}, row, channel);
      total.scale_sums(Engine::output_factor(problem_) * rows_[row].v_scale);
      const bool is_real = index < rows * kQuads && channel < problem_.value_dim();
      if (FK_RARELY(is_one_of_runs)) carry(total, fk::min(index, rows * kQuads - 1), is_real);
      if (!is_real || block_.work.precedes_run) continue;
      total.store(problem_, params_.split, block_.work.segment, rows_[row].record,
                  rows_[row].target, channel);
    }
  }

  // Adds the runs before to this one, and keeps the total for the next.
  FK_DEVICE void carry(Partial& total, int index, bool is_real) const {
    static_assert(sizeof(Partial) == kCarryBytes);
    Partial& kept = reinterpret_cast<Partial*>(shared_at(params_.config.carry_offset))[index];
    Partial before[1];
    if (is_real && block_.work.follows_run) before[0] = kept;
    total.add(before, [](int) { return true; });
    if (is_real) kept = total;
  }

  // With requests of one length, all blocks would turn to their next at once, and memory would
  // idle.
  FK_DEVICE void stagger() const {
    const DecodeConfig& config = params_.config;
    if (uniform(block_.scheduler.range_size() < config.staggered_tiles)) return;
    sleep_for(config.blocks_per_part.quotient(blockIdx.x) * config.stagger_cycles);
  }

  // False if the plan turned out to be stale, in which case nothing has been written.
  FK_DEVICE bool attend(bool is_early) const {
    const int region = warp_id() * params_.config.warp_bytes;
    Pipeline pipeline(params_, block_, region);

    // The prologue: stage the queries and fill the pipeline.
    const char* own_query = query_row(threadIdx.x);
    if (is_last_warp()) describe_rows();
    typename Pipeline::Pages guessed, actual;
    if (is_early) {
      if (own_query)
        prefetch_to_l2(
            own_query + offset_of(threadIdx.x % kVec8s * kVec8, problem_.q.layout.channel_stride),
            1);
      guessed = pipeline.guess_pages();
      wait_then_let_next_start();
      actual = pipeline.template read_pages<PlainLoad>();
    } else {
      pipeline.look_up_pages();
    }
    // These loads go ahead of the cache's, which they would otherwise queue behind.
    const RawVec8 query(problem_.q.layout, own_query, threadIdx.x % kVec8s);
    const bool opens_combiner = threadIdx.x == blockDim.x - kWarpSize;
    const uint64_t counter_word = opens_combiner ? block_.combiner.peek() : 0;
    bool is_stale = is_early && params_.config.caches_requests &&
                    update_cached_requests<PlainLoad>(problem_, block_.cached_requests());
    wait_for_copies<0>();
    pipeline.fill_stage();
    stage_queries(query);
#pragma unroll
    for (int i = 0; i < Pipeline::kStages; ++i)
      is_stale |= guessed.of_stage[i] != actual.of_stage[i];
    if (FK_RARELY(params_.config.has_head_arrays) && is_last_warp()) load_head_values();
    if (FK_RARELY(sync_and_any(is_stale))) {
      wait_for_copies<0>();
      return false;
    }
    if (opens_combiner) block_.combiner.open(counter_word);
    if (FK_RARELY(is_early && params_.config.stagger_cycles)) stagger();
    if (Pipeline::kTilesAhead == 2) pipeline.fill_stage();

    Engine engine(params_, rows_);
    for (Tile tile; pipeline.wait(tile); pipeline.release()) {
      auto scores = engine.dot(tile);
      if (FK_RARELY(needs_rules(problem_, rows_, Engine::kRows, tile.ref)))
        engine.apply_rules(scores, tile.ref);
      engine.softmax(scores);
      engine.accumulate(scores, tile);
    }

    // The epilogue: combine the warps, and then the parts of a split request.
    const Segment& segment = block_.work.segment;
    const int busy_warps = uniform(
        fk::clamp(ceil_div(segment.keys.end - segment.keys.begin, kTileKeys), 1, warp_count()));
    if (warp_id() < busy_warps)
      engine.publish(reinterpret_cast<float*>(shared_at(region)), block_.rows);
    __syncthreads();
    combine_warps(busy_warps);
    if (uniform(segment.slots.count > 1 && !block_.work.precedes_run)) {
      block_.combiner.combine(problem_, params_.split, segment.slots, [this](int row) {
        return Destination{rows_[row].record, rows_[row].target};
      });
    }
    return true;
  }

  const DecodeParams& params_;
  const AttentionProblem& problem_;
  DecodeRow* rows_;
  DecodeBlock& block_;
};

template <class Engine>
__global__ void __launch_bounds__(Engine::kMaxThreads, 1)
    decode(const FK_GRID_CONSTANT DecodeParams params) {
  if constexpr (Engine::kSpecialized == Type::kNone) {
    Decoder<Engine>(params).run();
  } else if constexpr (Engine::kIsTurings != (kArch < 80)) {
    __trap();
  } else {
    DecodeParams known = params;
    for_each_specialized_field(known.problem, known.config, Engine::kSpecialized, Engine::kDim,
                               [](auto& field, auto value) { field = value; });
    // batch_invariant takes no specialized variant.
    known.split.keeps_splits = false;
    known.split.spare_tiles = 0;
    Decoder<Engine>(known).run();
  }
}

}  // namespace fatattn::kernels
