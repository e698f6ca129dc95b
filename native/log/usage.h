// What a call reads and writes.
#pragma once

#include <functional>
#include <vector>

#include "common/views.h"
#include "tuning/shape_class.h"

namespace fatattn {

struct Traffic {
  double bytes;  // every input and result that counts, once
  double keys;   // that a sequence's queries see, on average
};

struct Usage {
  CallShape shape;
  int64_t page_size = 0;
  bool is_causal = false;
  const char* gate = nullptr;  // of kda, as the command line names it

  // Traffic depends on these vectors. On a GPU, their data is first replaced by a copy.
  struct Vector {
    Indices indices;
    int64_t count;
  };
  std::vector<Vector> vectors;
  std::function<Traffic(const std::vector<Vector>&)> traffic;
};

// Of a call whose traffic the host knows.
inline Usage fixed_usage(const CallShape& shape, double bytes) {
  Usage usage{};
  usage.shape = shape;
  usage.traffic = [bytes](const auto&) { return Traffic{bytes, 0}; };
  return usage;
}

// The same, for one that has rows and no heads.
inline Usage rows_usage(Operation operation, const RowLayout& layout, int64_t rows, double bytes) {
  return fixed_usage(
      {operation, layout.format, Type::kNone, Type::kNone, 0, 0, layout.channels, 0, rows, 0, 0},
      bytes);
}

inline double bytes_of(const RowLayout& layout) {
  return layout.format == Type::kNone ? 0 : double(row_bytes(layout.format, layout.channels));
}

}  // namespace fatattn
