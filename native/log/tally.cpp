#include "log/tally.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "fatkernels/runtime/error.h"

namespace fatattn {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kVersion = 1;

int64_t mean(double sum, int64_t count) { return count ? std::llround(sum / double(count)) : 0; }

// A captured call's lengths are not known yet.
int64_t mean_keys(const TallyRow& row) {
  return row.measured_calls ? mean(row.keys, row.measured_calls) : mean(row.capacity, row.calls);
}

bool has_keys(const CallShape& shape) {
  return shape.operation <= Operation::kMla || shape.operation == Operation::kSparseMla ||
         shape.operation == Operation::kSelectKeys;
}

std::string device_of(const LoggedCall& call) {
  return call.ordinal == kCpuOrdinal ? "CPU" : concat("GPU ", call.ordinal);
}

Json shape_json(const TallyRow& row) {
  const Usage& usage = row.first.usage;
  const CallShape& shape = usage.shape;
  Json json{{"batch", mean(row.batch, row.calls)}};
  for (const auto& [name, count] : {std::pair{"queries", mean(row.queries, row.calls)},
                                    {"heads", shape.heads},
                                    {"kv_heads", shape.kv_heads},
                                    {"dim", shape.dim},
                                    {"value_dim", shape.value_dim}}) {
    if (count) json[name] = count;
  }
  for (const auto& [name, type] : {std::pair{"dtype", shape.dtype},
                                   {"k_format", shape.k_format},
                                   {"v_format", shape.v_format}}) {
    if (type != Type::kNone) json[name] = name_of(type);
  }
  if (usage.gate) json["gate"] = usage.gate;
  if (has_keys(shape)) {
    json.update({{"keys", mean_keys(row)},
                 {"capacity", mean(row.capacity, row.calls)},
                 {"page_size", usage.page_size},
                 {"causal", usage.is_causal}});
  }
  return json;
}

std::string shape_text(const TallyRow& row) {
  const Usage& usage = row.first.usage;
  const CallShape& shape = usage.shape;
  std::string text = concat(mean(row.batch, row.calls));
  text += shape.heads      ? concat(" x ", mean(row.queries, row.calls), " tokens")
          : shape.kv_heads ? " tokens"
                           : " rows";
  if (has_keys(shape)) text += concat(", ", mean_keys(row), " keys");
  if (shape.kv_heads)
    text += concat(", heads ", shape.heads ? concat(shape.heads, "/") : "", shape.kv_heads);
  text += concat(", size ", shape.dim);
  if (shape.value_dim && shape.value_dim != shape.dim) text += concat("/", shape.value_dim);
  text += concat(", ", name_of(shape.dtype));
  const bool differs = shape.v_format != Type::kNone && shape.v_format != shape.k_format;
  if (differs || (shape.k_format != Type::kNone && shape.k_format != shape.dtype)) {
    text += concat(" with ", name_of(shape.k_format),
                   differs ? concat("/", name_of(shape.v_format)) : "");
  }
  if (usage.page_size) text += concat(", pages of ", usage.page_size);
  return usage.gate ? concat(text, ", ", usage.gate) : text;
}

Json gigabytes_per_second(const TallyRow& row) {
  return row.microseconds > 0 ? Json(row.bytes / row.microseconds / 1000) : Json();
}

// To a tenth; a dash for null.
std::string figure(const Json& value) {
  if (value.is_null()) return "-";
  const int64_t tenths = std::llround(value.get<double>() * 10);
  return concat(tenths / 10, ".", tenths % 10);
}

// Calls whose probe failed count as the others' mean.
Json microseconds_of(const TallyRow& row, int64_t calls) {
  return row.measured_calls ? Json(row.microseconds / double(row.measured_calls) * double(calls))
                            : Json();
}

}  // namespace

void TallyRow::measure(Traffic traffic, double call_microseconds) {
  ++measured_calls;
  microseconds += call_microseconds;
  bytes += traffic.bytes;
  keys += traffic.keys;
}

std::shared_ptr<TallyRow> Tally::count(const LoggedCall& call) {
  const Usage& usage = call.usage;
  auto& row = rows_[{usage.shape.shape_class(), usage.page_size, usage.is_causal,
                     usage.gate ? usage.gate : "", call.kernel, call.fallback ? call.fallback : "",
                     call.ordinal, call.is_captured}];
  if (!row) row = std::make_shared<TallyRow>(TallyRow{call});
  ++row->calls;
  row->batch += double(usage.shape.batch);
  row->queries += double(usage.shape.queries);
  row->capacity += double(usage.shape.capacity);
  return row;
}

std::vector<const TallyRow*> Tally::longest_first() const {
  std::vector<const TallyRow*> rows;
  for (const auto& entry : rows_) rows.push_back(entry.second.get());
  std::stable_sort(rows.begin(), rows.end(),
                   [](auto* a, auto* b) { return a->microseconds > b->microseconds; });
  return rows;
}

std::string Tally::table() const {
  if (rows_.empty()) return "fatattn: no calls were logged\n";
  constexpr size_t kColumns = 9, kFirstFigure = 4;
  std::vector<std::array<std::string, kColumns>> lines{{"operation", "shape", "kernel", "device",
                                                        "calls", "total us", "us a call", "GB/s",
                                                        "fallback"}};
  for (const TallyRow* row : longest_first()) {
    const LoggedCall& call = row->first;
    lines.push_back({name_of(call.usage.shape.operation), shape_text(*row), call.kernel,
                     device_of(call) + (call.is_captured ? ", captured" : ""), concat(row->calls),
                     figure(microseconds_of(*row, row->calls)), figure(microseconds_of(*row, 1)),
                     figure(gigabytes_per_second(*row)), call.fallback ? call.fallback : "-"});
  }
  size_t widths[kColumns] = {};
  for (const auto& line : lines) {
    for (size_t i = 0; i < kColumns; ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  std::string text;
  for (const auto& line : lines) {
    for (size_t i = 0; i + 1 < kColumns; ++i) {
      const std::string padding(widths[i] - line[i].size(), ' ');
      text += (i < kFirstFigure ? line[i] + padding : padding + line[i]) + "  ";
    }
    text += line.back() + "\n";
  }
  return text;
}

std::string Tally::json() const {
  Json rows = Json::array();
  for (const TallyRow* row : longest_first()) {
    const LoggedCall& call = row->first;
    rows.push_back({{"operation", name_of(call.usage.shape.operation)},
                    {"shape", shape_json(*row)},
                    {"kernel", call.kernel},
                    {"device", device_of(call)},
                    {"captured", call.is_captured},
                    {"calls", row->calls},
                    {"us", microseconds_of(*row, row->calls)},
                    {"gb_per_s", gigabytes_per_second(*row)},
                    {"fallback", call.fallback ? Json(call.fallback) : Json()}});
  }
  return Json{{"format", "fatattn call log"}, {"version", kVersion}, {"rows", rows}}.dump(2) + "\n";
}

}  // namespace fatattn
