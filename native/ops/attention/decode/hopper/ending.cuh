// Turns the warps' partial results into a block's, and the blocks' into the output. Up to 16 parts
// of a dealt request send each row to the inbox of a part that owns it: within a cluster, or by
// mail. Other parts meet at a counter in the workspace.
#pragma once

#include "fatkernels/ptx/cluster.cuh"
#include "fatkernels/ptx/tma.cuh"
#include "ops/attention/common/combiner.cuh"
#include "ops/attention/common/records.cuh"
#include "ops/attention/decode/hopper/mail.cuh"
#include "ops/attention/decode/hopper/shares.cuh"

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
    if (share.meeting == Meeting::kCluster && own_rank(share.meeting) < owners(share.rows)) {
      block().inbox_full.init(1);
      arrive_expecting(block().inbox_full, inbox(share.rows, blockIdx.x).stride * gridDim.x);
    }
    if (FK_RARELY(segment.slots.count > 1)) {
      block().combiner = Combiner(problem_, params_.split, segment.slots, record, segment.part,
                                  segment.slots.count, share.rows);
    }
  }

  // Half a sector is written only once L2 has read the rest, and a wait for mail would read it too.
  FK_DEVICE void warm_mailbox() const {
    const int rank = own_rank(Meeting::kMail);
    if (rank < hopper_.owners.value() && fresh_warp_id() == warp_count() - 1)
      prefetch_bytes_if(is_elected(), mailbox(rank), hopper_.mailbox_bytes);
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
    const bool is_whole = uniform(share.segment.slots.count) == 1;
    Meeting meeting = Meeting(uniform(int(share.meeting)));
    RecordSets sets = results();
    int count = all_rows, first_row = 0, row_step = 1;
    const int warp_first = fresh_warp_id() * kWarpSize, lane = fresh_lane_id();
    if (meeting == Meeting::kCluster) wait_for_cluster();
    __syncthreads();
#pragma unroll 1
    for (;; meeting = Meeting::kCounter) {
#pragma unroll 1
      for (int first = warp_first; first < count * kQuads; first += blockDim.x) {
        const uint32_t index = first + lane, channel = index % kQuads * 4;
        const int row = fk::min<int>(index / kQuads, count - 1);
        const bool is_real = index < count * kQuads;
        const Partial total = merged_records<kDim>(sets, row, channel);
        if (meeting != Meeting::kCounter) {
          send(meeting, total, is_real, row, channel, all_rows);
        } else {
          write(total, is_real, is_whole, rows()[first_row + row * row_step], channel);
        }
      }
      first_row = own_rank(meeting);
      if (meeting == Meeting::kCounter || first_row >= owners(all_rows)) break;
      sets = inbox(all_rows, first_row);
      count = owned_rows(all_rows, first_row);
      row_step = hopper_.owners.value();
      if (meeting == Meeting::kCluster) {
        block().inbox_full.wait(0);
      } else {
        __syncthreads();  // mail takes the place of the warps' results
        collect<kMailBatch>(mailbox(first_row), sets.stride * sets.count);
        __syncthreads();
      }
    }
    if (FK_RARELY(!is_whole)) {
      block().combiner.combine(problem_, params_.split, share.segment.slots, [this](int row) {
        return Destination{rows()[row].record, rows()[row].target};
      });
    }
  }

 private:
  static constexpr int kDim = Engine::kDim, kQuads = kDim / 4;
  static constexpr int kMailBatch = Engine::kMaxThreads < 512 ? 9 : 5;  // for a row of 16 parts

  FK_DEVICE RecordSets results() const {
    return {(hopper_.stages - 1) * params_.config.stage_bytes, params_.config.warp_bytes,
            warp_count()};
  }

  // Among the owners. Those of mail are the last blocks to start, so they wait for few that may not
  // be running. Those of a cluster are the first: synccheck cannot follow a barrier past eight.
  static FK_DEVICE int own_rank(Meeting meeting) {
    return meeting == Meeting::kCluster ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  }
  FK_DEVICE int owners(int rows) const { return fk::min(rows, hopper_.owners.value()); }
  FK_DEVICE int owned_rows(int rows, int owner) const {
    return hopper_.owners.ceil_quotient(rows - owner);
  }
  FK_DEVICE RecordSets inbox(int rows, int owner) const {
    return {hopper_.inbox_offset, owned_rows(rows, owner) * kRecordBytes<kDim>, int(gridDim.x)};
  }
  FK_DEVICE char* mailbox(int owner) const {
    const int index = (blockIdx.z * gridDim.y + blockIdx.y) * hopper_.owners.value() + owner;
    return stepped(reinterpret_cast<char*>(params_.split.partials), index, hopper_.mailbox_bytes);
  }

  // Into the output, or into the record of the share's slot.
  FK_DEVICE void write(Partial total, bool is_real, bool is_whole, const DecodeRow& row,
                       int channel) const {
    total.scale_sums(Engine::output_factor(problem_) * row.v_scale);
    is_real &= channel < problem_.value_dim();
    if (FK_RARELY(!is_whole)) {
      const Segment& segment = block().share.segment;
      char* record =
          reinterpret_cast<char*>(params_.split.in_slot(row.record, segment.slots[segment.part]));
      store_if(is_real, record + 4 * channel, bit_cast<uint4>(total.sums));
      store_if(is_real && channel == 0, record + 4 * params_.split.state_offset(),
               bit_cast<Words<8>>(total.state));
      return;
    }
    const Type type = problem_.out.layout.format;
    const auto [factor, lse] = row.target.finish(total.state);
    total.scale_sums(factor);
    const auto pair = [&](int first) {
      const float x = total.sums[first], y = total.sums[first + 1];
      return type == Type::kBf16 ? pack<true>(x, y) : pack<false>(x, y);
    };
    char* out = row.target.out;
    if (Engine::kSpecialized != Type::kBf16)
      store_if(is_real && type == Type::kF32, out + 4 * channel, bit_cast<uint4>(total.sums));
    store_if(is_real && type != Type::kF32, out + 2 * channel, Words<8>{{pair(0), pair(2)}});
    store_if(is_real && channel == 0 && problem_.lse.data, row.target.lse, bit_cast<Words<4>>(lse));
  }

  FK_DEVICE void send(Meeting meeting, const Partial& total, bool is_real, int row, int channel,
                      int rows) const {
    const int owner = hopper_.owners.remainder(row);
    const int record =
        blockIdx.x * inbox(rows, owner).stride + hopper_.owners.quotient(row) * kRecordBytes<kDim>;
    const float state[4] = {total.state.reference, total.state.sum};
    if (meeting == Meeting::kCluster) {
      const char* there = shared_at(hopper_.inbox_offset + record);
      send_if(is_real, owner, there + 4 * channel, total.sums, block().inbox_full);
      send_if(is_real && channel == 0, owner, there + 4 * kDim, state, block().inbox_full);
    } else {
      post_if(is_real, mailbox(owner), record + 4 * channel, total.sums);
      post_if(is_real && channel == 0, mailbox(owner), record + 4 * kDim, state);
    }
  }

  const HopperConfig& hopper_;
  const DecodeParams& params_;
  const AttentionProblem& problem_;
};

}  // namespace fatattn::kernels::hopper
