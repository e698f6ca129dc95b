// One log's rows, and their two printed forms.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "log/usage.h"

namespace fatattn {

constexpr int kCpuOrdinal = -1;

struct LoggedCall {
  Usage usage;
  std::string kernel;
  const char* fallback;
  int ordinal = kCpuOrdinal;
  bool is_captured = false;
};

struct TallyRow {
  LoggedCall first;
  int64_t calls = 0;
  double batch = 0, queries = 0, capacity = 0;  // summed over the calls
  int64_t measured_calls = 0;
  double microseconds = 0, bytes = 0, keys = 0;  // summed over those

  void measure(Traffic traffic, double call_microseconds);
};

class Tally {
 public:
  // The row may outlive the tally, to receive a measurement that comes late.
  std::shared_ptr<TallyRow> count(const LoggedCall& call);

  std::string table() const;
  std::string json() const;

 private:
  std::vector<const TallyRow*> longest_first() const;

  using Key =
      std::tuple<ShapeClass, int64_t, bool, std::string, std::string, std::string, int, bool>;
  std::map<Key, std::shared_ptr<TallyRow>> rows_;
};

}  // namespace fatattn
