#include "api/index_checks.h"

namespace fatattn {

int64_t checked_length(const char* name, const Indices& offsets, int64_t index, int64_t total) {
  const int64_t begin = offsets.at(index), end = offsets.at(index + 1);
  if (begin < 0 || end < begin || end > total) {
    bad_value(name, "[", index, "] and [", index + 1, "] are ", begin, " and ", end,
              "; offsets must not decrease, and must lie from 0 to the ", total, " packed tokens");
  }
  return end - begin;
}

void check_pages(const Indices& table, int64_t request, int64_t begin, int64_t end, int64_t pages) {
  for (int64_t entry = begin; entry < end; ++entry) {
    const int64_t page = table.at(entry, request);
    if (page < 0 || page >= pages)
      bad_value("page_table[", request, ", ", entry, "] is ", page, ", but the pool has ", pages,
                " pages");
  }
}

void check_scale(const Call& call, const char* name, HeadValues scales, int64_t kv_heads) {
  if (!checks_contents(call) || !scales.is_array()) return;
  HostCopies copies(call);
  Indices words{scales.data, 0, scales.head_stride, true, false};
  copies.fetch(words, kv_heads);
  scales.data = words.data;
  for (int head = 0; head < kv_heads; ++head) {
    if (const float scale = scales.at(head); scale == 0 || !std::isfinite(scale))
      bad_value(name, " is ", scale, " for head ", head, "; it must be finite, and not zero");
  }
}

std::vector<int64_t> checked_slots(const Call& call, const char* name, const Indices& slots,
                                   int64_t count, int64_t slot_count, int64_t rows) {
  if (!checks_contents(call)) return {};
  Indices readable = slots;
  HostCopies copies(call);
  copies.fetch(readable, count, rows);
  std::vector<int64_t> used;
  for (int64_t index = 0; index < count * rows; ++index) {
    const int64_t slot = readable.at(index / rows, index % rows);
    if (slot >= slot_count) {
      bad_value(name, "[", index / rows, rows > 1 ? concat(", ", index % rows) : "", "] is ", slot,
                ", but the cache has ", slot_count, " slots");
    }
    if (slot >= 0) used.push_back(slot);
  }
  std::sort(used.begin(), used.end());
  const auto repeated = std::adjacent_find(used.begin(), used.end());
  if (repeated != used.end()) {
    bad_value(name, " holds ", *repeated, " twice; mark padding with a negative slot");
  }
  return used;
}

}  // namespace fatattn
