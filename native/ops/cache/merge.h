// Joins attention results over disjoint sets of keys.
#pragma once

#include "common/formats.h"

namespace fatattn {

constexpr int kMergeRowAxes = 3;

struct MergeProblem {
  struct Array {
    char* data;
    int64_t part_stride;
    int64_t strides[kMergeRowAxes];  // innermost first

    FK_HD char* at(int64_t part, const int64_t (&row)[kMergeRowAxes]) const {
      return data + part * part_stride + row[0] * strides[0] + row[1] * strides[1] +
             row[2] * strides[2];
    }
  };
  struct Stack {
    Array out, lse;
    int64_t parts;
    int64_t channel_stride;
  };

  Stack stacks[FATATTN_MAX_MERGE_STACKS];
  Stack result;                    // null LSE data: not wanted
  int64_t extents[kMergeRowAxes];  // innermost first; unused axes are 1
  int64_t channels;
  int32_t stack_count;
  Type type;

  static constexpr int kUnitChannels = 4;

  FK_HD int64_t units_per_row() const { return ceil_div(channels, kUnitChannels); }
  FK_HD int64_t units() const { return extents[0] * extents[1] * extents[2] * units_per_row(); }

  FK_HD void run(int64_t unit) const {
    const int64_t first = unit % units_per_row() * kUnitChannels, flat = unit / units_per_row();
    const int64_t row[] = {flat % extents[0], flat / extents[0] % extents[1],
                           flat / extents[0] / extents[1]};
    float top = kLowestFloat;
    for_each_part(row, [&](const Stack&, int64_t, float lse) { top = fk::max(top, lse); });

    // Sums start at -0, the one value whose addition changes no bits, so a lone part is copied.
    float total = 0, sums[kUnitChannels] = {-0.0f, -0.0f, -0.0f, -0.0f};
    for_each_part(row, [&](const Stack& stack, int64_t part, float lse) {
      const float weight = expf(lse - top);
      const char* values = stack.out.at(part, row);
      total += weight;
      FK_UNROLL
      for (int i = 0; i < kUnitChannels; ++i) {
        if (first + i >= channels) continue;
        sums[i] += weight * load_float(type, values + (first + i) * stack.channel_stride);
      }
    });

    FK_UNROLL
    for (int i = 0; i < kUnitChannels; ++i) {
      if (first + i >= channels) continue;
      store_float(type, result.out.at(0, row) + (first + i) * result.channel_stride,
                  total == 0 ? 0 : sums[i] / total);
    }
    if (first == 0 && result.lse.data) store_as(result.lse.at(0, row), top + logf(total));
  }

 private:
  template <class Action>
  FK_HD void for_each_part(const int64_t (&row)[kMergeRowAxes], Action action) const {
    for (int index = 0; index < stack_count; ++index) {
      const Stack& stack = stacks[index];
      for (int64_t part = 0; part < stack.parts; ++part) {
        const float lse = load_as<float>(stack.lse.at(part, row));
        if (lse != -kInfinity) action(stack, part, lse);
      }
    }
  }
};

}  // namespace fatattn
