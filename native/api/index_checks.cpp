#include "api/index_checks.h"

#include <list>
#include <vector>

namespace fatattn {
namespace {

// Makes index arrays readable here, copying them from the GPU if that is where they are.
class HostCopies {
 public:
  explicit HostCopies(const Call& call) : call_(call) {}

  void fetch(Indices& indices, int64_t count, int64_t rows = 1) {
    const auto [lowest, bytes] = indices.extent(count, rows);
    if (call_.is_on_cpu() || bytes == 0) return;
    std::vector<char>& copy = copies_.emplace_back(bytes);
    call_.stream().read(copy.data(), indices.data + lowest, copy.size());
    indices.data = copy.data() - lowest;
  }

 private:
  const Call& call_;
  std::list<std::vector<char>> copies_;
};

bool is_wanted(const Call& call) { return call.is_on_cpu() || call.options().validate; }

// The length of one sequence of a packed array.
int64_t checked_length(const char* name, const Indices& offsets, int64_t index, int64_t total) {
  const int64_t begin = offsets.at(index), end = offsets.at(index + 1);
  if (begin < 0 || end < begin || end > total) {
    bad_value(name, "[", index, "] and [", index + 1, "] are ", begin, " and ", end,
              "; offsets must not decrease, and must lie from 0 to the ", total, " packed tokens");
  }
  return end - begin;
}

void check_request(const AttentionProblem& problem, int64_t index) {
  if (problem.cu_seqlens_q) {
    const int64_t queries =
        checked_length("cu_seqlens_q", problem.cu_seqlens_q, index, problem.packed_queries);
    if (problem.mask && queries > problem.mask.queries) {
      bad_value("cu_seqlens_q gives sequence ", index, " ", queries,
                " queries, but the mask covers ", problem.mask.queries);
    }
  }
  int64_t capacity = problem.max_keys;
  if (problem.cu_seqlens_k) {
    capacity = checked_length("cu_seqlens_k", problem.cu_seqlens_k, index, problem.packed_keys);
  }
  if (problem.kv_lens) {
    const int64_t keys = problem.kv_lens.at(index);
    if (keys < 0 || keys > capacity) {
      bad_value("kv_lens[", index, "] is ", keys, "; it must be from 0 to ", capacity,
                ", which is what the cache holds");
    }
  }

  const auto request = problem.request(index);
  if (problem.mask && request.keys > problem.mask.keys) {
    bad_value(problem.kv_lens ? "kv_lens" : "cu_seqlens_k", " gives sequence ", index, " ",
              request.keys, " keys, but the mask covers ", problem.mask.keys);
  }
  if (!problem.page_table || request.queries == 0) return;
  const auto keys = problem.visible<int64_t>(request, 0, request.queries - 1);
  if (keys.begin == keys.end) return;
  for (int64_t entry = keys.begin / problem.page_size; entry * problem.page_size < keys.end;
       ++entry) {
    const int64_t page = problem.page_table.at(entry, index);
    if (page < 0 || page >= problem.pages) {
      bad_value("page_table[", index, ", ", entry, "] is ", page, ", but the pool has ",
                problem.pages, " pages");
    }
  }
}

}  // namespace

void check_lengths(const Call& call, AttentionProblem problem, int64_t table_width) {
  if (!is_wanted(call)) return;
  HostCopies copies(call);
  copies.fetch(problem.cu_seqlens_q, problem.batch + 1);
  copies.fetch(problem.cu_seqlens_k, problem.batch + 1);
  copies.fetch(problem.kv_lens, problem.batch);
  copies.fetch(problem.page_table, table_width, problem.batch);
  for (int64_t index = 0; index < problem.batch; ++index) check_request(problem, index);
}

void check_sequences(const Call& call, const KdaProblem& problem) {
  if (!is_wanted(call)) return;
  if (problem.state_indices) {
    checked_slots(call, "state_indices", problem.state_indices, problem.batch, problem.slots);
  }
  Indices offsets = problem.cu_seqlens;
  HostCopies copies(call);
  copies.fetch(offsets, problem.batch + 1);
  for (int64_t index = 0; offsets && index < problem.batch; ++index) {
    checked_length("cu_seqlens", offsets, index, problem.total_tokens);
  }
}

void check_scales(const Call& call, const HeadValues& k_scale, const HeadValues& v_scale,
                  int64_t kv_heads) {
  if (!is_wanted(call)) return;
  HostCopies copies(call);
  for (auto [name, scales] : {std::pair("k_scale", k_scale), std::pair("v_scale", v_scale)}) {
    Indices words{scales.data, 0, scales.head_stride, scales.is_array(), false};
    copies.fetch(words, kv_heads);
    scales.data = words.data;
    for (int head = 0; scales.is_array() && head < kv_heads; ++head) {
      if (const float scale = scales.at(head); scale == 0 || !std::isfinite(scale))
        bad_value(name, " is ", scale, " for head ", head, "; it must be finite, and not zero");
    }
  }
}

std::vector<int64_t> checked_slots(const Call& call, const char* name, const Indices& slots,
                                   int64_t count, int64_t slot_count) {
  if (!is_wanted(call)) return {};
  Indices readable = slots;
  HostCopies copies(call);
  copies.fetch(readable, count);
  std::vector<int64_t> used;
  for (int64_t index = 0; index < count; ++index) {
    const int64_t slot = readable.at(index);
    if (slot >= slot_count) {
      bad_value(name, "[", index, "] is ", slot, ", but the cache has ", slot_count, " slots");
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
