// Turns the warps' partial results into a block's, and the blocks' into the output. The blocks of a
// cluster deal the rows among themselves, and send each to its owner's inbox. Other parts of a
// request meet in the workspace.
#pragma once

#include "fatkernels/ptx/cluster.cuh"
#include "fatkernels/ptx/tma.cuh"
#include "ops/attention/common/combiner.cuh"
#include "ops/attention/decode/hopper/shares.cuh"
#include "ops/attention/decode/records.cuh"

namespace fatattn::kernels::hopper {

// It lives in shared memory.
struct Block {
  Share share;
  Combiner combiner;
  Barrier inbox_full;
  TileScheduler schedulers[kMostHopperWarps];
};
static_assert(sizeof(Block) <= kHopperBlockBytes);

template <class Engine>
class Ending {
 public:
  FK_DEVICE explicit Ending(const HopperParams& params)
      : hopper_(params.hopper), params_(params.decode), problem_(params.decode.problem) {}

  FK_DEVICE DecodeRow* rows() const {
    return reinterpret_cast<DecodeRow*>(shared_at(params_.config.rows_offset));
  }
  FK_DEVICE Block& block() const { return *reinterpret_cast<Block*>(rows() + Engine::kRows); }

  // Where a warp leaves its result.
  FK_DEVICE float* own_records() const {
    return reinterpret_cast<float*>(
        shared_at(results().first + fresh_warp_id() * results().stride));
  }

  // One thread calls this before the block syncs. `record` is that of the first row.
  FK_DEVICE void expect(const Share& share, float* record) const {
    const Segment& segment = share.segment;
    block().share = share;
    if (share.is_clustered && owns_rows(share.rows)) {
      block().inbox_full.init(1);
      arrive_expecting(block().inbox_full,
                       owned_rows(share.rows) * gridDim.x * (4 * kDim + sizeof(SoftmaxState)));
    }
    if (FK_RARELY(segment.slots.count > 1)) {
      block().combiner = Combiner(problem_, params_.split, segment.slots, record, segment.part,
                                  segment.slots.count, share.rows);
    }
  }

  // The whole block calls this where it would wait anyway.
  FK_DEVICE void open() const {
    if (threadIdx.x == blockDim.x - kWarpSize && block().share.segment.slots.count > 1)
      block().combiner.open(block().combiner.peek());
    __syncwarp();
  }

  // The inbox is merged by the same code as the warps' results, which is in the cache by then.
  FK_DEVICE void finish() const {
    const Share& share = block().share;
    const int all_rows = uniform(share.rows);
    RecordSets sets = results();
    int count = all_rows, first_row = 0, row_step = 1;
    __syncthreads();
#pragma unroll 1
    for (bool sends = uniform(share.is_clustered);; sends = false) {
#pragma unroll 1
      for (int first = fresh_warp_id() * kWarpSize; first < count * kQuads; first += blockDim.x) {
        const int index = first + fresh_lane_id(), channel = index % kQuads * 4;
        const int row = fk::min(index / kQuads, count - 1);
        const Partial total = merged_records<kDim>(sets, row, channel);
        if (sends) {
          send(total, index < count * kQuads, row, channel, inbox(all_rows));
        } else {
          write(total, index < count * kQuads, rows()[first_row + row * row_step], channel);
        }
      }
      if (!sends || !owns_rows(all_rows)) break;
      sets = inbox(all_rows);
      count = owned_rows(all_rows);
      first_row = blockIdx.x;
      row_step = gridDim.x;
      block().inbox_full.wait(0);
    }
    if (uniform(share.segment.slots.count > 1)) {
      block().combiner.combine(problem_, params_.split, share.segment.slots, [this](int row) {
        return Destination{rows()[row].record, rows()[row].target};
      });
    }
  }

 private:
  static constexpr int kDim = Engine::kDim, kQuads = kDim / 4;

  FK_DEVICE RecordSets results() const {
    return {(hopper_.stages - 1) * params_.config.stage_bytes, params_.config.warp_bytes,
            warp_count()};
  }

  // A block that owns none has no barrier, since synccheck refuses a phase that expects no bytes.
  static FK_DEVICE bool owns_rows(int rows) { return int(blockIdx.x) < rows; }
  FK_DEVICE int owned_rows(int rows) const {
    return hopper_.parts.ceil_quotient(rows - int(blockIdx.x));
  }
  FK_DEVICE RecordSets inbox(int rows) const {
    return {hopper_.inbox_offset, hopper_.parts.ceil_quotient(rows) * kRecordBytes<kDim>,
            int(gridDim.x)};
  }

  // Into the output, or into the record of the share's slot.
  FK_DEVICE void write(Partial total, bool is_real, const DecodeRow& row, int channel) const {
    const Segment& segment = block().share.segment;
    const bool is_whole = segment.slots.count == 1;
    const Type type = is_whole ? problem_.out.layout.format : Type::kF32;
    const auto [factor, lse] = row.target.finish(total.state);
    total.scale_sums(Engine::output_factor(problem_) * row.v_scale);
    total.scale_sums(is_whole ? factor : 1);
    float* record = params_.split.in_slot(row.record, segment.slots[segment.part]);
    char* start = is_whole ? row.target.out : reinterpret_cast<char*>(record);
    const auto pair = [&](int first) {
      const float x = total.sums[first], y = total.sums[first + 1];
      return type == Type::kBf16 ? pack<true>(x, y) : pack<false>(x, y);
    };
    is_real &= channel < problem_.value_dim();
    if (FK_RARELY(uniform(is_whole && problem_.out.layout.alignment < 16))) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        char* at = start + offset_of(channel + i, problem_.out.layout.channel_stride);
        store_if(is_real && type == Type::kF32, at, bit_cast<Words<4>>(total.sums[i]));
        store_if(is_real && type != Type::kF32, at, uint16_t(pair(i / 2 * 2) >> i % 2 * 16));
      }
    } else {
      store_if(is_real && type == Type::kF32, start + 4 * channel, bit_cast<uint4>(total.sums));
      store_if(is_real && type != Type::kF32, start + 2 * channel, Words<8>{{pair(0), pair(2)}});
    }
    is_real &= channel == 0;
    store_if(is_real && is_whole && problem_.lse.data, row.target.lse, bit_cast<Words<4>>(lse));
    store_if(is_real && !is_whole, start + 4 * params_.split.state_offset(),
             bit_cast<Words<8>>(total.state));
  }

  FK_DEVICE void send(const Partial& total, bool is_real, int row, int channel,
                      RecordSets sets) const {
    const int owner = hopper_.parts.remainder(row);
    const char* record = shared_at(sets.first + blockIdx.x * sets.stride +
                                   hopper_.parts.quotient(row) * kRecordBytes<kDim>);
    send_if(is_real, owner, record + 4 * channel, total.sums, block().inbox_full);
    send_if(is_real && channel == 0, owner, record + 4 * kDim, total.state, block().inbox_full);
  }

  const HopperConfig& hopper_;
  const DecodeParams& params_;
  const AttentionProblem& problem_;
};

}  // namespace fatattn::kernels::hopper
