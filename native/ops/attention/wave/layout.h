// How a one-wave kernel spreads a call over the card. It is chosen by a model of each way's time.
#pragma once

#include "ops/attention/common/kernel.h"
#include "ops/attention/wave/params.h"

namespace fatattn {

struct WaveLayout {
  const WaveVariant* variant;  // null if there is no way
  int index;
  int groups, row_blocks;
  int ranges;  // blocks for each stream
  int stages;
  int slot_rows;  // the most that a block can have, even under a low hint
  float us;

  int block_rows() const { return groups * variant->group_rows; }
  int stages_offset() const { return kWaveHeaderBytes + groups * variant->query_bytes; }
  int sums_offset() const { return kSlotStatesOffset + 8 * block_rows(); }
  int slot_bytes() const {
    return sums_offset() + slot_rows * variant->row_cells() * kCellChannels * 4;
  }
};

WaveLayout quickest_wave(const Pass& pass, const TunedTarget& target);

// What the pass would take on the kernels that come after it.
float us_without_wave(const Pass& pass, const TunedTarget& target);

}  // namespace fatattn
