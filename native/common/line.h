// Shares work out evenly. Units, each some rows and their keys, are laid end to end on a line, with
// their costs for lengths. Every gang of blocks takes the same length of it, and so a unit may be
// cut into parts.
#pragma once

#include "common/namespace.h"
#include "fatkernels/ptx/numbers.h"

namespace fatattn {

// Units of one cost, side by side.
struct Stretch {
  int32_t start, units, cost;
};

// One gang's part of a unit.
struct Portion {
  int32_t first_gang, parts;
  float begin, end;  // as fractions of the unit

  // Neighbouring parts agree on their boundary, which is a multiple of `grain`.
  static FK_HD int32_t key_at(float fraction, int32_t keys, Divisor grain) {
    if (fraction >= 1) return keys;
    return fk::min(int32_t(fraction * float(grain.ceil_quotient(keys)) + 0.5f) * grain.value(),
                   keys);
  }
};

struct Line {
  static constexpr int32_t kLongest = 1 << 29;
  static constexpr int32_t kNeverCut = INT32_MAX;

  int32_t quota;  // each gang's length
  int32_t snap;   // a shorter end of a unit is not cut off

  struct Units {
    int32_t begin, end;
  };

  FK_HD Units units_of(int32_t gang, Stretch stretch) const {
    const auto before = [&](int32_t position) {
      const int32_t distance = position - stretch.start;
      return distance > 0
                 ? fk::min<int32_t>(ceil_div(uint32_t(distance), stretch.cost), stretch.units)
                 : 0;
    };
    return {before(gang * quota - last_point(stretch.cost)),
            before((gang + 1) * quota - first_point(stretch.cost))};
  }

  // Of a unit that the gang has a part of.
  FK_HD Portion portion(int32_t gang, int32_t start, int32_t cost) const {
    const int32_t first = uint32_t(start + first_point(cost)) / quota,
                  last = uint32_t(start + last_point(cost)) / quota;
    const auto fraction = [&](int32_t at) {
      return quick_divide(float(at * quota - start), float(cost));
    };
    return {first, last - first + 1, gang == first ? 0 : fraction(gang),
            gang == last ? 1 : fraction(gang + 1)};
  }

 private:
  // A unit goes to the gangs that hold these two points, and to any between them.
  FK_HD int32_t first_point(int32_t cost) const { return fk::min(snap, (cost - 1) / 2); }
  FK_HD int32_t last_point(int32_t cost) const {
    return snap < cost / 2 ? cost - 1 - snap : first_point(cost);
  }
};

// What the host knows of a line whose units' lengths are on the device.
struct LinePlan {
  int32_t gangs;
  int32_t overhead_keys;  // that a block could have read while it turns to another unit
  float resolution;       // the length of a key; it keeps the line within kLongest
  int32_t least_quota, snap;

  FK_HD int32_t cost(int32_t keys) const {
    return int32_t(float(keys + overhead_keys) * resolution) + 1;
  }

  FK_HD Line line(int32_t length) const {
    return {fk::max<int32_t>(ceil_div(uint32_t(length), gangs), least_quota), snap};
  }
};

struct LineCosts {
  int overhead_keys, least_keys, snap_keys;
};

// `snap_keys` is negative if no unit may be cut.
inline LinePlan plan_line(int gangs, double most_units, int64_t most_keys, LineCosts costs) {
  const double most_length = fk::max(most_units, 1.0) * double(most_keys + costs.overhead_keys + 1);
  float resolution = 64;
  while (most_length * resolution > Line::kLongest / 2) resolution /= 2;
  const float least_quota =
      fk::min(float(costs.least_keys) * resolution, float(Line::kLongest / gangs));
  return {gangs, costs.overhead_keys, resolution, fk::max(int32_t(least_quota), 1),
          costs.snap_keys < 0 ? Line::kNeverCut : int32_t(float(costs.snap_keys) * resolution)};
}

// A count of gangs, at least `share` of `most`, over which equal units fall evenly; or else `most`.
inline int even_gangs(int64_t units, int most, double share) {
  if (units == 0) return most;
  const int64_t turns = ceil_div(units, most);
  const int64_t gangs = units <= most ? most / units * units : units % turns ? 0 : units / turns;
  return double(gangs) >= share * most ? int(gangs) : most;
}

}  // namespace fatattn
