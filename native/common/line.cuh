// Finds a gang's pieces of a line whose lengths are on the device.
#pragma once

#include "common/line.h"
#include "fatkernels/ptx/grid.cuh"

namespace fatattn::kernels {

using namespace fk::ptx;

// A request's units, and the keys that each is charged for.
struct Demand {
  int32_t units, keys;
};

struct Piece {
  int32_t request;  // negative past the gang's last piece
  int32_t unit, units;
  Portion portion;

  // A prompt's later queries see more keys. Taken from both ends in turn, any run of its units
  // costs about the mean.
  FK_DEVICE int32_t folded_unit() const { return unit % 2 ? units - 1 - unit / 2 : unit / 2; }
};

// A whole warp calls this. Lane i gets piece `first` + i.
template <class DemandOf>
FK_DEVICE Piece find_piece(const LinePlan& plan, int32_t gang, int32_t first, int32_t requests,
                           DemandOf demand_of) {
  const auto stretch_of = [&](int32_t request) {
    const Demand demand = demand_of(fk::min(request, requests - 1));
    return Stretch{0, request < requests ? demand.units : 0, plan.cost(demand.keys)};
  };
  const int lane = fresh_lane_id();
  // Offsets that overlap could make the line longer than the host allowed for.
  uint64_t own_length = 0;
  Stretch stretch{};
#pragma unroll 1
  for (int32_t base = (requests - 1) & -kWarpSize; base >= 0; base -= kWarpSize) {
    stretch = stretch_of(base + lane);
    own_length += uint64_t(stretch.units) * uint32_t(stretch.cost);
  }
  Piece piece{-1, 0, 0, {}};
  const uint32_t capped = uint32_t(fk::min<uint64_t>(own_length, Line::kLongest));
  if (uniform(lanes_total(capped >> 5) >= Line::kLongest >> 5)) return piece;
  const Line line = plan.line(lanes_total(capped));

  int32_t position = 0, wanted = first + lane;
  Stretch found{};
#pragma unroll 1
  for (int32_t base = 0; base < requests && uniform(position < (gang + 1) * line.quota);
       base += kWarpSize) {
    if (base > 0) stretch = stretch_of(base + lane);
    const int32_t length = stretch.units * stretch.cost, start = position;
    position += lanes_total(length);
    if (uniform(position <= gang * line.quota)) continue;
    stretch.start = start + lanes_prefix_sum(length) - length;
    const Line::Units own = line.units_of(gang, stretch);
    const int32_t through = lanes_prefix_sum(own.end - own.begin);
    int source = 0;
#pragma unroll
    for (int step = kWarpSize / 2; step > 0; step /= 2)
      source += __shfl_sync(kAllLanes, through, source + step - 1) <= wanted ? step : 0;
    const auto take = [source](int32_t value) { return __shfl_sync(kAllLanes, value, source); };
    const Stretch taken{take(stretch.start), take(stretch.units), take(stretch.cost)};
    const int32_t unit = take(own.end - through) + wanted;
    const int32_t count = __shfl_sync(kAllLanes, through, kWarpSize - 1);
    if (wanted >= 0 && wanted < count) {
      piece = {base + source, unit, taken.units, {}};
      found = taken;
    }
    wanted -= count;
  }
  if (piece.request >= 0)
    piece.portion = line.portion(gang, found.start + piece.unit * found.cost, found.cost);
  return piece;
}

}  // namespace fatattn::kernels
