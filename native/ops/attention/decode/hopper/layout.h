// How the Hopper kernel spreads a call over the card. It is chosen by a model of each way's time.
#pragma once

#include "ops/attention/common/kernel.h"
#include "ops/attention/decode/hopper/params.h"
#include "ops/attention/decode/hopper/tuning.h"

namespace fatattn {

// That a block can have, if it has a multiprocessor to itself.
constexpr int kFewestHopperWarps = 4;

// What follows from the problem and the variant.
struct HopperShape {
  const DecodeVariant& variant;
  int rows;  // in a block
  int row_blocks, streams;
  DecodeTile k, v;
  bool may_be_uneven;  // in lengths that only the device knows

  HopperShape(const Pass& pass, int index);

  int tile_bytes() const { return kTileKeys * (k.row_bytes + v.row_bytes); }
  // UnalignedWords reads one word past a row of blocks, which must not be the next stage's.
  int stage_bytes() const {
    const bool reads_past = !v.is_swizzled && v.row_bytes + 12 == v.pitch;
    return kTileKeys * (k.pitch + v.pitch) + (reads_past ? 128 : 0);
  }
  int record_bytes() const { return 4 * KeySplit::floats_per_record(variant.dim); }
  int query_bytes() const { return variant.rows * mma_query_pitch(variant.dim); }
  int inbox_bytes(int cluster) const {
    return cluster > 1 ? round_up(rows, cluster) * record_bytes() : 0;
  }
  int warp_bytes(int stages) const {
    return (stages - 1) * stage_bytes() +
           fk::max(stage_bytes(), round_up(rows * record_bytes(), 128));
  }
  // Without the warps' regions.
  int block_bytes(int cluster) const {
    return query_bytes() + inbox_bytes(cluster) + variant.rows * int(sizeof(DecodeRow)) +
           kHopperBlockBytes;
  }
};

struct HopperLayout {
  int parts;   // of each request; zero if the batch always goes by stream-K
  int ranges;  // blocks for each stream
  int cluster;
  int warps = 0, stages = 0;
  float streaming_us = 0, total_us = 0;
};

HopperLayout quickest_layout(const Pass& pass, const TunedTarget& target, const HopperShape& shape);

}  // namespace fatattn
