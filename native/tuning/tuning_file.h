// What `fatattn tune` found on a user's own cards. docs/tuning.md describes the format.
#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "fatkernels/runtime/device.h"
#include "tuning/options.h"
#include "tuning/shape_class.h"

namespace fatattn {

// Settings, in terms that outlive any one kernel. Zero leaves a matter to the planner, which also
// cuts every setting down to what fits the card and the workspace. So none can make a call fail.
struct Overrides {
  Tier tier = Tier::kAny;
  int crossover_rows = 0;  // query tokens x group, up to which decode runs
  int tile_rows = 0;       // of queries or of a state, in one block
  int blocks = 0;          // per multiprocessor
  int warps = 0;           // per block
  int stages = 0;          // in a block's pipeline
  int splits = 0;          // of a sequence

  bool operator==(const Overrides&) const = default;
};

constexpr int value_or(int wanted, int otherwise) { return wanted ? wanted : otherwise; }

struct TunedRow {
  Overrides overrides;
  std::string origin;
};

struct TunedGpu {
  std::string file, name;
  int sm, multiprocessors;
  std::map<ShapeClass, TunedRow> rows;
};

struct TuningFile {
  std::string path;
  std::vector<TunedGpu> gpus;

  // Throws if the file was made for other cards. A typical card takes any of its architecture, or
  // gets null.
  const TunedGpu* for_card(const Device& card) const;
};

// These throw an error that names the file and the cause.
TuningFile parse_tuning(const std::string& path, std::string_view text);
TuningFile read_tuning(const std::string& path);
const TuningFile& load_tuning(const std::string& path);  // reads it once, and keeps it

}  // namespace fatattn
