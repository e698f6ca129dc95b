// Decode: a copy with arithmetic attached. Each KV row is read once for the whole GQA group and all
// query tokens. Every warp runs its own softmax over its own tiles, and they are joined at the end.
//
// A small call is all latency, at about 300 instructions a microsecond. So from sm_90 a block plans
// its work while the kernel before it still runs, from lengths that may yet change. It reads them
// again beside its first real loads, and starts over if they did.
//
// An Engine supplies the arithmetic for one tier; this file is everything else.
#pragma once

#include <iterator>
#include <utility>

#include "kernels/common/meeting.cuh"
#include "kernels/decode/tile_ring.cuh"

namespace fatattn::kernels {

// A softmax reference moves only when a score passes it by this much, so that the outputs are
// rarely rescaled. Weights therefore reach e^3.
constexpr float kReferenceSlack = 3.0f;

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
class Decoder {
 public:
  FATATTN_DEVICE explicit Decoder(const DecodeParams& params)
      : params_(params),
        problem_(params.problem),
        rows_(reinterpret_cast<DecodeRow*>(shared_at(params.shape.rows_offset))),
        block_(*reinterpret_cast<DecodeBlock*>(rows_ + Engine::kRows)) {
    static_assert(sizeof(DecodeBlock) <= kDecodeBlockBytes);
  }

  FATATTN_DEVICE void run() {
    const bool is_stashed = params_.shape.stashes_requests;
    bool is_early = kArch >= 90 && (is_stashed || !problem_.has_varying_lengths());
    if (!is_early) wait_then_let_next_start();
    if (is_stashed) {
      if (threadIdx.x < problem_.batch) block_.stash()[threadIdx.x] = read_request<UncachedLoad>();
      __syncthreads();
    }
    for (bool from_start = true;; is_early = false) {
      if (warp_id() == 0) plan(from_start);
      __syncthreads();
      if (uniform(block_.rows) == 0) {
        if (!is_early) return;
        wait_then_let_next_start();
        from_start = sync_and_any(update_stash());
        if (!from_start) return;
      } else {
        from_start = !attend(is_early);
        if (!from_start && !uniform(block_.queue.has_more(problem_))) return;
        __syncthreads();
      }
    }
  }

 private:
  static constexpr int kOctets = Engine::kDim / kOctet;
  using RawOctet = Words<4 * kOctet>;

  static FATATTN_DEVICE void wait_then_let_next_start() {
    wait_for_previous_kernel();
    let_next_kernel_start();
  }

  template <class Load>
  FATATTN_DEVICE SplitRequest read_request() const {
    return problem_.request<Load>(int32_t(threadIdx.x));
  }

  // True if this thread's request was stale.
  FATATTN_DEVICE bool update_stash() const {
    if (!params_.shape.stashes_requests || threadIdx.x >= problem_.batch) return false;
    const SplitRequest now = read_request<PlainLoad>();
    const SplitRequest was = block_.stash()[threadIdx.x];
    block_.stash()[threadIdx.x] = now;
    return now.keys != was.keys || now.queries != was.queries || now.first_key != was.first_key ||
           now.first_query != was.first_query;
  }

  // Takes the next segment, and works out all about its rows that needs no loads.
  FATATTN_DEVICE void plan(bool from_start) const {
    block_.template advance<Engine::kRows>(params_, from_start);
    __syncwarp();
    if (lane_id() >= Engine::kRows || block_.rows == 0) return;
    const SplitRequest& request = block_.work.request;
    const int query = block_.query(params_.shape, lane_id());
    const int head = block_.head(params_.shape, lane_id());
    rows_[lane_id()] = {RowRules(problem_, request, query, head, 0),
                        RowTarget(problem_, request, query, head, -kInfinity),
                        problem_.q.at(request.index, request.first_query + query, head),
                        params_.split.record(problem_, query, head),
                        0,
                        head};
  }

  // Thread `index` takes octet index % kOctets of row index / kOctets.
  FATATTN_DEVICE bool has_query(int index) const {
    return index / kOctets < block_.rows && index % kOctets * kOctet < problem_.dim();
  }

  // Starts a load without waiting for it.
  FATATTN_DEVICE RawOctet fetch_query(int index) const {
    RawOctet raw{};
    if (!has_query(index) || !problem_.q.layout.has_aligned_octets()) return raw;
    const char* row = rows_[index / kOctets].query;
    if (problem_.q.layout.format == Type::kF32) return load_as<RawOctet>(row + index % kOctets * 32);
    const auto half = load_as<Words<16>>(row + index % kOctets * 16);
    return {{half.word[0], half.word[1], half.word[2], half.word[3]}};
  }

  FATATTN_DEVICE void stage_queries(RawOctet raw) const {
    const RowLayout& layout = problem_.q.layout;
#pragma unroll 1
    for (int first = warp_id() * kWarpSize; first < Engine::kRows * kOctets;) {
      const int index = first + lane_id(), octet = index % kOctets;
      DecodeRow& row = rows_[index / kOctets];
      const Words<16> half{{raw.word[0], raw.word[1], raw.word[2], raw.word[3]}};
      Octet values = layout.format == Type::kF32   ? decode_octet<Type::kF32>(raw)
                     : layout.format == Type::kF16 ? decode_octet<Type::kF16>(half)
                                                   : decode_octet<Type::kBf16>(half);
      if (!layout.has_aligned_octets() && has_query(index)) {
#pragma unroll
        for (int i = 0; i < kOctet; ++i) {
          values.values[i] = load_float(layout.format, row.query + offset_of(octet * kOctet + i, layout.channel_stride));
        }
      }
      first += blockDim.x;
      if (first < Engine::kRows * kOctets) raw = fetch_query(first + lane_id());
      const float restore = Engine::stage_query(params_, index / kOctets, octet, values);
      if (octet != 0) continue;
      row.scale = restore * problem_.scale * problem_.k_scale.at(block_.kv_head);
      if (problem_.slopes.is_array()) row.rules.slope = problem_.slopes.at(row.head, block_.work.request.index);
      if (problem_.sinks.is_array()) row.target.sink = problem_.sinks.at(row.head);
    }
  }

  // Each warp has left a record per row in its region: kDim sums, then its SoftmaxState.
  FATATTN_DEVICE void join_warps() const {
    constexpr int kQuads = Engine::kDim / 4;
    const int rows = uniform(block_.rows);
    const float factor = Engine::output_factor(problem_) * problem_.v_scale.at(block_.kv_head);
#pragma unroll 1
    for (int first = warp_id() * kWarpSize; first < rows * kQuads; first += blockDim.x) {
      const int index = first + lane_id(), channel = index % kQuads * 4;
      const int row = smaller(index / kQuads, rows - 1);
      Partial total = Partial::join<4>(0, 1, warp_count(), [&](int warp) {
        const auto* records = reinterpret_cast<const float*>(shared_at(warp * params_.shape.warp_bytes));
        return Partial::load<false>(records + row * KeySplit::floats_per_record(Engine::kDim), channel,
                                    Engine::kDim);
      });
      total.scale_sums(factor);
      if (index >= rows * kQuads || channel >= problem_.value_dim()) continue;
      total.store(problem_, params_.split, block_.work.segment, rows_[row].record, rows_[row].target, channel);
    }
  }

  FATATTN_DEVICE Meeting meeting() const {
    return {params_.split, block_.work.segment.slots, rows_[0].record};
  }

  // False if the plan turned out to be stale, in which case nothing has been written.
  FATATTN_DEVICE bool attend(bool is_early) const {
    const Segment& segment = block_.work.segment;
    const int region = warp_id() * params_.shape.warp_bytes;
    TileRing<Engine::kRowBytes> ring(params_, block_, region);
    if (is_early) {
      if (threadIdx.x < block_.rows && problem_.q.layout.alignment) {
        prefetch_to_l2(rows_[threadIdx.x].query, int(row_bytes(problem_.q.layout.format, problem_.dim())));
      }
      ring.prefetch();
      wait_then_let_next_start();
    }
    // These loads go ahead of the cache's, which they would otherwise queue behind.
    const RawOctet query = fetch_query(threadIdx.x);
    const uint64_t meeting_word = meeting().peek();
    const bool is_stale = is_early && update_stash();
    ring.fill();
    stage_queries(query);
    if (sync_and_any(is_stale)) {
      wait_for_copies<0>();
      return false;
    }
    meeting().open(meeting_word);

    Engine engine(params_, rows_);
    const PlainTiles plain(problem_, rows_[0], rows_[Engine::kRows - 1]);
    for (Tile tile; ring.wait(tile); ring.release()) {
      auto scores = engine.dot(tile);
      if (!plain.include(tile.ticket)) engine.apply_rules(scores, tile.ticket);
      engine.softmax(scores);
      engine.accumulate(scores, tile);
    }

    engine.publish(reinterpret_cast<float*>(shared_at(region)), block_.rows);
    __syncthreads();
    join_warps();
    if (uniform(segment.slots.count) > 1) {
      meeting().join(problem_, segment.part, segment.slots.count, block_.rows, block_.verdict,
                   [this](int row) { return Destination{rows_[row].record, rows_[row].target}; });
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
    decode(const FATATTN_GRID_CONSTANT DecodeParams params) {
  Decoder<Engine>(params).run();
}

template <template <int> class Engine, int... kVariants>
const void* decode_kernel(int variant, std::integer_sequence<int, kVariants...>) {
  static const void* const kernels[] = {reinterpret_cast<const void*>(decode<Engine<kVariants>>)...};
  return kernels[variant];
}

}  // namespace fatattn::kernels
