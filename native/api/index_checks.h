// Checks of what the index and scale arrays hold: always on the CPU, and on a GPU under `validate`.
#pragma once

#include <list>
#include <vector>

#include "api/call.h"

namespace fatattn {

inline bool checks_contents(const Call& call) {
  return call.is_on_cpu() || call.options().validate;
}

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

// The length of one sequence of a packed array.
int64_t checked_length(const char* name, const Indices& offsets, int64_t index, int64_t total);

// The entries from `begin` to `end` of one request's row.
void check_pages(const Indices& table, int64_t request, int64_t begin, int64_t end, int64_t pages);

void check_scale(const Call& call, const char* name, HeadValues scales, int64_t kv_heads);

// Gives the slots in use, or none if it does not check.
std::vector<int64_t> checked_slots(const Call& call, const char* name, const Indices& slots,
                                   int64_t count, int64_t slot_count, int64_t rows = 1);

}  // namespace fatattn
