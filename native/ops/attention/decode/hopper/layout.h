// How the Hopper kernel spreads a call over the card. It is chosen by a model of each way's time.
#pragma once

#include "ops/attention/common/kernel.h"
#include "ops/attention/decode/hopper/params.h"
#include "ops/attention/decode/hopper/tuning.h"

namespace fatattn {

// That a block can have, if it has a multiprocessor to itself.
constexpr int kFewestHopperWarps = 4;

struct HopperLayout {
  int variant;
  int parts;   // of each request; zero if the batch always goes by stream-K
  int ranges;  // blocks for each stream
  Meeting meeting;
  int warps = 0, stages = 0;
  float streaming_us = 0, total_us = 0;

  int cluster() const { return meeting == Meeting::kCluster ? parts : 1; }
  // An owner of mail may wait for the other owners, so that many blocks must be able to run at
  // once.
  int owners() const { return fk::clamp(parts, 1, meeting == Meeting::kMail ? 4 : 8); }
};

// What follows from the problem and the variant.
struct HopperShape {
  int index;
  const DecodeVariant& variant;
  int rows;  // in a block
  int row_blocks, streams;
  DecodeTile k, v;
  bool may_be_uneven;  // in lengths that only the device knows

  HopperShape(const Pass& pass, int variant_index);

  int tile_bytes() const { return kTileKeys * (k.row_bytes + v.row_bytes); }
  // UnalignedWords reads one word past a row of blocks, which must not be the next stage's.
  int stage_bytes() const {
    const bool reads_past = !v.is_swizzled && v.row_bytes + 12 == v.pitch;
    return kTileKeys * (k.pitch + v.pitch) + (reads_past ? 128 : 0);
  }
  int record_bytes() const { return 4 * KeySplit::floats_per_record(variant.dim); }
  int query_bytes() const { return variant.rows * mma_query_pitch(variant.dim); }
  int inbox_bytes(const HopperLayout& layout) const {
    if (layout.meeting == Meeting::kCounter) return 0;
    return layout.parts * ceil_div(rows, layout.owners()) * record_bytes();
  }
  int warp_bytes(int stages) const {
    return (stages - 1) * stage_bytes() +
           fk::max(stage_bytes(), round_up(rows * record_bytes(), 128));
  }
  // Without the warps' regions.
  int block_bytes(const HopperLayout& layout) const {
    return query_bytes() + (layout.cluster() > 1 ? inbox_bytes(layout) : 0) +
           variant.rows * int(sizeof(DecodeRow)) + kHopperBlockBytes;
  }
};

// Over the variant that takes the call's rows at once, and those with fewer.
HopperLayout quickest_layout(const Pass& pass, const TunedTarget& target, int widest_variant);

}  // namespace fatattn
