// Turing's specialized variants hold the next tile in registers while they use the one in shared
// memory, which gives them a second stage without cp.async. Rows are whole, and there is no mask.
#pragma once

#include "ops/attention/decode/tile_pipeline.cuh"

namespace fatattn::kernels {

template <int kRowBytes>
class HoldingPipeline : public TilePipeline<kRowBytes> {
  using Base = TilePipeline<kRowBytes>;
  using Base::refs_;

 public:
  static constexpr int kTilesAhead = 2;

  using Base::Base;

  // The held tile goes into the stage, and the next one starts on its way.
  FK_DEVICE void fill_stage() {
    const TileRef arriving = held_ref_;
    if (arriving) {
      place(0);
#pragma unroll
      for (int first = kHeldBytes; first < kRowBytes; first += kHeldBytes) {
        fetch(first);
        place(first);
      }
    }
    held_ref_ = refs_[1];
    if (held_ref_) {
      __syncwarp();
      sources()[lane_id()] = this->next_address();
      __syncwarp();
      fetch(0);
      this->look_ahead();
    }
    refs_[0] = arriving;
  }

  FK_DEVICE void release() {
    __syncwarp();
    fill_stage();
  }

 private:
  // Of each row. The rest of a longer one is copied without overlap.
  static constexpr int kHeldBytes = fk::min(kRowBytes, 256);
  static constexpr int kHeldChunks = 8 * ceil_div(kHeldBytes, 128);

  FK_DEVICE uint64_t* sources() const { return this->header(this->stage()).sources; }

  // Eight lanes take eight rows, as in the other loaders.
  FK_DEVICE void fetch(int first) {
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) {
      const auto* row = reinterpret_cast<const char*>(sources()[(lane_id() & 24) + i % 8]);
      held_[i] = load_once<Words<16>>(row + lane_id() % 8 * 16 % kRowBytes + first + i / 8 * 128);
    }
  }

  FK_DEVICE void place(int first) const {
    const RowPlacing placing = this->placing_;
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) {
      store_shared_if(lane_id() % 8 * 16 < kRowBytes,
                      this->place_of(placing, i % 8) + first + i / 8 * 128, held_[i]);
    }
  }

  TileRef held_ref_;
  Words<16> held_[kHeldChunks];
};

}  // namespace fatattn::kernels
