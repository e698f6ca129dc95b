// A warp's ring of stages in shared memory. No tile straddles a page, so one address serves all of
// its rows. Eight lanes copy a row, and what lies outside the segment or the head arrives as zeros.
#pragma once

#include "fatkernels/ptx/copy.cuh"
#include "ops/attention/decode/hopper/tile_queue.cuh"

namespace fatattn::kernels::hopper {

// K or V. A row of blocks is copied as the aligned chunks that cover it. Rows that are four apart
// start at the same place in their first chunk.
template <int kDim, Type kFormat>
class RowCopier {
 public:
  FK_DEVICE RowCopier(const Rows& cache, const DecodeTile& tile) : cache_(cache), tile_(tile) {}

  FK_DEVICE void aim(const AttentionProblem& problem, int32_t request, int kv_head) {
    const char* head = cache_.at(problem.page_table ? 0 : request, 0, kv_head);
    first_lead_ = int(reinterpret_cast<uint64_t>(head));
    source_ = stepped(head, own_row(), token_stride()) + (own_offset() - lead(own_row()));
    work_out_now(source_);
  }

  // The bytes before a row, in its first chunk.
  FK_DEVICE int lead(int row) const {
    return kIsBlock ? (first_lead_ + (row & 3) * token_stride()) & 12 : 0;
  }

  FK_DEVICE int pitch() const {
    return kFormat == Type::kNone ? tile_.pitch : hopper_pitch(kFormat, kDim);
  }

  // Rows count from the segment's first key, and `rows` of them are real.
  FK_DEVICE void copy(int target, uint32_t page, int32_t token, int32_t first_row, uint32_t rows,
                      uint64_t policy) const {
    const char* source =
        stepped(stepped(source_, page, int32_t(cache_.outer_stride)), token, token_stride());
    const int bytes_left = lead(own_row()) + tile_.row_bytes - own_offset();
    target += own_row() * pitch() + own_offset();
    const auto copy_columns = [&](int begin, int end) {
      const char* from = source;
#pragma unroll
      for (int row = 0; row < kTileKeys; row += 4) {
        const bool is_real = uint32_t(first_row + own_row() + row) < rows;
        // See stream_if for why blocks, which are not swizzled, may not say so with a constant.
        const int flipped = kIsBlock ? int(tile_.is_swizzled) : (own_row() + row % 8) * 16;
        const int known_step = kFormat == Type::kNone ? 0 : row * pitch();
#pragma unroll
        for (int offset = begin; offset < end; offset += 128) {
          const bool is_inside = offset < bytes_left;
          stream_or_zero_if(is_inside || !kIsBlock, is_real && (is_inside || kIsBlock),
                            shared_at(target + row * pitch() - known_step), flipped,
                            known_step + offset, from + offset, policy);
        }
        from += 4 * token_stride();
      }
    };
    // Of the blocks, only q8_0 reaches the last 128 bytes.
    constexpr int kCommonBytes =
        kFormat == Type::kNone && kMostBytes > 128 ? kMostBytes / 128 * 128 : kMostBytes;
    copy_columns(0, kCommonBytes);
    if (kCommonBytes < kMostBytes && tile_.row_bytes + 12 > kCommonBytes)
      copy_columns(kCommonBytes, kMostBytes);
  }

 private:
  static constexpr bool kIsBlock = holds_blocks(kFormat);
  static constexpr int kMostBytes = most_row_bytes(kFormat, kDim) + (kIsBlock ? 12 : 0);

  static FK_DEVICE int own_row() { return lane_id() / 8; }
  static FK_DEVICE int own_offset() { return lane_id() % 8 * 16; }
  FK_DEVICE int32_t token_stride() const { return int32_t(cache_.token_stride); }

  const Rows& cache_;
  const DecodeTile& tile_;
  const char* source_;
  int first_lead_;
};

template <int kDim, Type kFormat>
class Stages {
 public:
  using Copier = RowCopier<kDim, kFormat>;

  struct Tile {
    static constexpr bool kHasAlignedWords = true;

    TileRef ref;
    int k, v;  // offsets into shared memory
    const Stages& stages;

    FK_DEVICE int k_row(int key, Type format) const {
      return k + stages.k_.lead(key) + key * hopper_pitch(format, kDim);
    }
    FK_DEVICE int v_row(int key, Type format) const {
      return v + stages.v_.lead(key) + key * hopper_pitch(format, kDim);
    }
  };

  FK_DEVICE explicit Stages(const HopperParams& params)
      : count_(params.hopper.stages),
        region_(warp_id() * params.decode.config.warp_bytes),
        policy_(params.hopper.l2_policy),
        params_(params.decode),
        k_(params_.problem.k, params_.config.k),
        v_(params_.problem.v, params_.config.v) {}

  FK_DEVICE void aim(int32_t request) {
    unsigned stream;  // read anew, so that no head's offset stays in registers
    asm volatile("mov.u32 %0, %%ctaid.y;" : "=r"(stream));
    const int kv_head = params_.config.row_blocks.quotient(stream);
    k_.aim(params_.problem, request, kv_head);
    v_.aim(params_.problem, request, kv_head);
  }

  // Fills all but the last, which may still hold the warp's previous result. That one takes the
  // first turn, empty.
  FK_DEVICE void start(const Share& share, TileQueue& queue) {
    keys_ = share.segment.keys;
    ref_ = {};
    stage_ = 0;
#pragma unroll 1
    for (int i = 1; i < count_; ++i) fill(queue);
  }

  // For the first tiles of a batch, if they were asked for before the mask was read.
  FK_DEVICE void heed(MaskScan::Verdicts verdicts) {
    ref_.bits |= verdicts.shown >> lane_id() & 1 ? verdicts.altered >> lane_id() & 1 : ~0u;
  }

  // The stage stays empty if the queue is drained.
  FK_DEVICE void fill(TileQueue& queue) {
    uint32_t page;
    const TileRef ref = queue.pop(page);
    if (uniform(bool(ref))) {
      page = fk::min(page, uint32_t(params_.problem.pages - 1));
      const int32_t token = params_.config.page_size.remainder(ref.first_key());
      const int32_t first_row = ref.first_key() - keys_.begin, rows = keys_.end - keys_.begin;
      k_.copy(k_offset(), page, token, first_row, rows, policy_);
      v_.copy(v_offset(), page, token, first_row, rows, policy_);
    }
    commit_copies();
    if (lane_id() == stage_) ref_ = ref;
    stage_ = stage_ + 1 == count_ ? 0 : stage_ + 1;
  }

  FK_DEVICE bool are_empty() const { return !__any_sync(kAllLanes, bool(ref_)); }

  // The oldest, which the next `fill` overwrites. It may be empty.
  FK_DEVICE Tile wait() const {
    const TileRef ref{__shfl_sync(kAllLanes, ref_.bits, stage_)};
    wait_for_copies<kMostHopperStages - 1>();
    if (count_ <= 3) wait_for_copies<2>();
    if (count_ <= 2) wait_for_copies<1>();
    __syncwarp();
    return {ref, k_offset(), v_offset(), *this};
  }

 private:
  FK_DEVICE int k_offset() const { return region_ + stage_ * params_.config.stage_bytes; }
  FK_DEVICE int v_offset() const { return k_offset() + kTileKeys * k_.pitch(); }

  const int count_, region_;
  const uint64_t& policy_;
  const DecodeParams& params_;
  Copier k_, v_;
  KeyRange<int32_t> keys_;
  TileRef ref_;  // lane i holds that of stage i
  int stage_;
};

}  // namespace fatattn::kernels::hopper
