// The arithmetic that kernels share with the host, checked where no GPU is needed.
#include <cstdlib>
#include <iostream>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "ops/attention/decode/tile_plan.h"
#include "ops/attention/mla/tcgen05_params.h"

using namespace fatattn;

#define EXPECT(condition)                                                 \
  if (!(condition)) {                                                     \
    std::cerr << "line " << __LINE__ << ": expected " #condition << '\n'; \
    std::exit(1);                                                         \
  }

std::mt19937 generator(1);

// Small and large values are equally likely.
int32_t any_below_bit(int bits) {
  return int32_t(generator() >> (32 - bits) >> generator() % bits);
}

void check_division() {
  for (int trial = 0; trial < 200000; ++trial) {
    const int32_t divisor = any_below_bit(30) + 1;
    for (const int32_t n : {any_below_bit(31), INT32_MAX, divisor - 1, divisor}) {
      EXPECT(Divisor(divisor).quotient(n) == n / divisor);
    }
  }
}

// Every key must be in exactly one segment, and every segment of a cut request in its own slot.
void check_cover(const KeySplit& split, const std::vector<Tiles>& requests,
                 const std::vector<std::vector<Segment>>& segments, int slot_count) {
  std::set<int> used;
  for (size_t index = 0; index < requests.size(); ++index) {
    int32_t next_key = requests[index].keys.begin, next_part = 0;
    EXPECT(!segments[index].empty() && int(segments[index].size()) <= split.parts.value());
    for (const Segment& segment : segments[index]) {
      EXPECT(segment.part == next_part++ && segment.slots.count == int(segments[index].size()));
      const int slot = segment.slots[segment.part];
      EXPECT(segment.slots.count == 1 || (slot < slot_count && used.insert(slot).second));
      if (segment.keys.begin >= segment.keys.end) continue;
      EXPECT(segment.keys.begin == next_key);
      next_key = segment.keys.end;
    }
    EXPECT(next_key == requests[index].keys.end);
  }
}

void check_schedules(bool has_equal_lengths) {
  AttentionProblem problem{};
  problem.window_left = any_below_bit(27);
  const int batch = any_below_bit(7) + 1, fair_parts = any_below_bit(5) + 1;
  const int parts = has_equal_lengths ? batch * fair_parts : any_below_bit(9) + 1;
  KeySplit split{};
  split.parts = Divisor(parts);
  split.fair_parts = Divisor(fk::max(parts / batch, 1));
  split.min_tiles = Divisor(any_below_bit(4) + 1);
  split.segment_cost = any_below_bit(5);
  split.snap = fk::min(any_below_bit(5), split.segment_cost);

  std::vector<Tiles> requests;
  std::vector<std::vector<Segment>> pieces(batch), ranges(batch);
  int32_t total = 0, keys = any_below_bit(26);
  for (int index = 0; index < batch; ++index) {
    if (!has_equal_lengths) keys = any_below_bit(26);
    const SplitRequest request{index, 0, 3, 0, keys};
    total += split.cost(requests.emplace_back(problem, request).count);
    Segment segment;
    for (int part = 0; split.split_kv_segment(request, requests.back(), part, segment); ++part) {
      pieces[index].push_back(segment);
    }
  }
  check_cover(split, requests, pieces, batch * parts);

  const int32_t size = split.range_size(total);
  EXPECT(int64_t(size) * parts >= total);
  Span span{0, 0};
  for (int index = 0; index < batch; ++index) {
    span = {span.end, span.end + split.cost(requests[index].count)};
    EXPECT(!has_equal_lengths || span.begin % size == 0);
    for (int share = span.begin / size; share * size < span.end; ++share) {
      const Segment segment = split.stream_k_segment(span, requests[index], size, share);
      if (segment.exists()) ranges[index].push_back(segment);
    }
  }
  check_cover(split, requests, ranges, 2 * parts);
}

// Stream-K must give each request the splits that it has alone. A slot may be used again only by
// the range that has used it, and not while another range may still write to its set.
void check_kept_splits() {
  AttentionProblem problem{};
  problem.window_left = 1 << 27;
  problem.batch = any_below_bit(8) + 1;
  KeySplit alone{};
  alone.parts = alone.fair_parts = Divisor(any_below_bit(6) + 1);
  alone.min_tiles = Divisor(any_below_bit(4) + 1);
  alone.spare_tiles = alone.min_tiles.value() - 1;
  alone.segment_cost = any_below_bit(5) + 1;
  KeySplit split = alone;
  split.keeps_splits = true;
  split.parts = Divisor(any_below_bit(7) + 1);

  std::vector<SplitRequest> requests;
  int32_t total = 0;
  for (int index = 0; index < problem.batch; ++index)
    total +=
        split.cost(Tiles(problem, requests.emplace_back(index, 0, 1, 0, any_below_bit(17))).count);
  const int32_t size = split.range_size(total);
  std::map<int, int> owners;  // of each set: a range, or -1 if several share it
  Span span{0, 0};
  for (const SplitRequest& request : requests) {
    const Tiles tiles(problem, request);
    span = {span.end, span.end + split.cost(tiles.count)};
    int part = 0, owner = 0;
    Segment segment, expected;
    std::set<int> sets;
    for (int range = span.begin / size; range * size < span.end; ++range) {
      for (int done = 0;
           done < split.kept_splits(problem, request, span, tiles, size, range, done, segment);
           ++done) {
        EXPECT(alone.split_kv_segment(request, tiles, part, expected));
        EXPECT(segment.part == part && segment.slots.count == expected.slots.count &&
               segment.keys.begin == expected.keys.begin && segment.keys.end == expected.keys.end);
        sets.insert(segment.slots.first / split.fair_parts.value());
        owner = part++ == 0 || owner == range ? range : -1;
      }
    }
    EXPECT(part == alone.split_count(tiles) && sets.size() == 1);
    EXPECT(*sets.begin() < fk::min<int64_t>(problem.batch, 2 * split.parts.value()));
    const auto [entry, is_new] = owners.emplace(*sets.begin(), owner);
    EXPECT(is_new || (owner >= 0 && entry->second == owner));
  }
}

// As CUTLASS cuts them, no split may be empty: that would hang its kernel, or leave no result.
void check_tcgen05_splits() {
  const int32_t keys = any_below_bit(20) + 1, wanted = any_below_bit(8) + 1;
  const int32_t splits = filled_splits(keys, wanted), tiles = ceil_div(keys, kTcgen05Keys);
  EXPECT(splits >= 1 && splits <= wanted && (splits - 1) * ceil_div(tiles, splits) < tiles);
  EXPECT(filled_splits(0, wanted) == 0);
}

// Rows of 72 bytes of q4_0, in arrays that end in the middle of a 16-byte chunk.
void check_copies_of_blocks() {
  const auto rows = [](uint64_t first, int alignment, uint64_t end) {
    return Rows{reinterpret_cast<char*>(first), 0, 0, 0, {Type::kQ4_0, alignment, 128, 1, end}};
  };
  const Rows k = rows(4096, 16, 4096 + 9 * 144 + 72), v = rows(4096 + 72, 8, 4096 + 10 * 144);
  EXPECT(!decode_tile(k, v, 128).is_awkward && !decode_tile(v, k, 128).is_awkward);
  EXPECT(decode_tile(k, k, 128).is_awkward);
  EXPECT(decode_tile(k, rows(8192, 16, 16384), 128).is_awkward);
}

int main() {
  check_copies_of_blocks();
  for (int trial = 0; trial < 4000; ++trial) check_tcgen05_splits();
  check_division();
  for (int trial = 0; trial < 2000; ++trial) check_kept_splits();
  for (int trial = 0; trial < 4000; ++trial) check_schedules(trial % 2);
}
