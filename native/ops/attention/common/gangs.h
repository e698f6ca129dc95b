// Stream-K for requests with any numbers of rows; see split.h for the plain form.
//
// A unit is one block of rows of one KV head (row r is query r / G, head r % G of the group). Up to
// four units of a request form a gang, whose blocks walk the same keys side by side, so that the
// cache is read from memory once for all of them. The gangs of each width lie end to end on a line
// of their own. The lines get blocks in proportion to their work, and are cut into equal ranges.
#pragma once

#include "ops/attention/common/split.h"

namespace fatattn {

constexpr int kGangWidth = 4;
constexpr int kSlopeBits = 16;

// For a width of 1 to 4, with no division.
FK_HD uint32_t over_width(uint32_t count, uint32_t width) {
  return width == 3 ? count / 3 : count >> width / 2;
}

// Costs are in positions on a line, each of 2^position_bits keys.
struct GangPlan {
  Divisor group, block_rows, tile_keys, kv_heads;
  int32_t places;  // for units that run at once; zero if there are no lines
  int32_t position_bits;
  int32_t slope;  // the further keys that each gang of a prompt sees, times 2^kSlopeBits
  float inverse_slope;
  int32_t item_cost;     // to start and finish a gang
  int32_t combine_cost;  // further, if it is cut
  int32_t snap;          // a cut this near to a gang's end moves there
  int32_t least_range;

  // Every gang then takes one position, so that none is cut.
  FK_HD GangPlan counting_if(bool counts) const {
    GangPlan plan = *this;
    if (counts) plan.position_bits = 31, plan.item_cost = plan.least_range = 1;
    return plan;
  }
};

// Those of one request.
class Gangs {
 public:
  FK_HD Gangs(const AttentionProblem& problem, const KeySplit& split, const GangPlan& plan,
              const SplitRequest& request)
      : rows_(rows_of(split, plan, request)),
        units_(units_of(plan, rows_)),
        first_keys_(keys_from(problem, plan, request, 0)),
        most_keys_(fk::max(first_keys_, keys_from(problem, plan, request,
                                                  rows_ - kGangWidth * plan.block_rows.value()))) {}

  static FK_HD int32_t rows_of(const KeySplit& split, const GangPlan& plan,
                               const SplitRequest& request) {
    return split.serves(request) ? request.queries * plan.group.value() : 0;
  }
  static FK_HD int32_t units_of(const GangPlan& plan, int32_t rows) {
    return plan.block_rows.ceil_quotient(rows) * plan.kv_heads.value();
  }
  static FK_HD int32_t count(uint32_t units, int width) {
    return width == kGangWidth ? units / kGangWidth : units % kGangWidth == uint32_t(width);
  }

  FK_HD int32_t units() const { return units_; }
  FK_HD int32_t count(int width) const { return count(units_, width); }
  FK_HD int32_t first_keys() const { return first_keys_; }
  FK_HD int32_t most_keys() const { return most_keys_; }

  // What the first `gangs` take of their line. Later rows see more keys, up to the window's width.
  FK_HD int32_t length(const GangPlan& plan, int width, int32_t gangs) const {
    const float knee =
        width == kGangWidth ? float(most_keys_ - first_keys_) * plan.inverse_slope : 0;
    const int32_t rising = fk::min(int32_t(fk::min(knee, 0x1p30f)), gangs);
    const int64_t keys = int64_t{rising} * first_keys_ + int64_t{gangs - rising} * most_keys_ +
                         (int64_t{rising} * plan.slope * rising >> (kSlopeBits + 1));
    return gangs * plan.item_cost + int32_t(keys >> plan.position_bits);
  }

  struct Unit {
    int32_t kv_head, row_block;
    KeyRange<int32_t> keys;  // of its gang
  };

  // Units go by fours of row blocks, then by heads.
  FK_HD Unit unit(const AttentionProblem& problem, const GangPlan& plan,
                  const SplitRequest& request, int width, int32_t gang, int member) const {
    const uint32_t index = (width == kGangWidth ? gang : units_ / kGangWidth) * kGangWidth + member;
    const int32_t first_block = plan.kv_heads.quotient(index / kGangWidth) * kGangWidth;
    const uint32_t rest = index - first_block * plan.kv_heads.value(),
                   blocks = fk::min(plan.block_rows.ceil_quotient(rows_) - first_block, kGangWidth);
    const uint32_t kv_head = over_width(rest, blocks);
    return {int32_t(kv_head), int32_t(first_block + rest - kv_head * blocks),
            visible(problem, plan, request, first_block * plan.block_rows.value())};
  }

 private:
  // To a gang's worth of rows.
  FK_HD KeyRange<int32_t> visible(const AttentionProblem& problem, const GangPlan& plan,
                                  const SplitRequest& request, int32_t first_row) const {
    const int32_t end = fk::min(first_row + kGangWidth * plan.block_rows.value(), rows_);
    return problem.visible(request, plan.group.quotient(fk::max(first_row, 0)),
                           plan.group.quotient(fk::max(end - 1, 0)));
  }
  FK_HD int32_t keys_from(const AttentionProblem& problem, const GangPlan& plan,
                          const SplitRequest& request, int32_t first_row) const {
    const auto [begin, end] = visible(problem, plan, request, first_row);
    return end - begin;
  }

  int32_t rows_, units_, first_keys_, most_keys_;
};

// What some requests add up to.
struct Survey {
  static constexpr int kSums = kGangWidth + 1, kFields = kSums + 2;
  static constexpr uint32_t kMostWork = 1 << 30;

  uint32_t lengths[kGangWidth];  // of the lines, the narrowest first
  // For a kernel that can also deal out each request's splits as items.
  uint32_t items;
  uint32_t longest_item;
  uint32_t straggle;  // by which the last item to start might outlast the others

  // Gives the request's work, which is its part of `work()`.
  FK_HD uint32_t add(const AttentionProblem& problem, const KeySplit& split, const GangPlan& plan,
                     const SplitRequest& request) {
    const Gangs gangs(problem, split, plan, request);
    const uint32_t wide = gangs.length(plan, kGangWidth, gangs.count(kGangWidth)),
                   narrow = gangs.length(plan, 1, 1), rest = uint32_t(gangs.units()) % kGangWidth;
    lengths[kGangWidth - 1] += wide;
    FK_UNROLL
    for (uint32_t width = 1; width < kGangWidth; ++width)
      lengths[width - 1] += width == rest ? narrow : 0;
    const uint32_t own_work = kGangWidth * wide + rest * narrow;

    const int32_t parts = split.split_count(Tiles(problem, request));
    const auto item = [&](int32_t keys) {
      const int32_t own = int32_t(quick_divide(float(keys), float(parts)));
      return gangs.units() ? plan.item_cost + (own >> plan.position_bits) : 0;
    };
    // A prompt's short items come last, and fill the time that its long ones take.
    const int32_t filled = int32_t(quick_divide(float(own_work), float(plan.places)));
    items += gangs.units() * parts;
    longest_item = fk::max<uint32_t>(longest_item, item(gangs.most_keys()));
    straggle = fk::max<uint32_t>(
        straggle, fk::max(item(gangs.first_keys()), item(gangs.most_keys()) - filled));
    return own_work;
  }

  FK_HD uint32_t length(int width) const {
    return width > 2    ? (width == 4 ? lengths[3] : lengths[2])
           : width == 2 ? lengths[1]
                        : lengths[0];
  }

  FK_HD float work() const {
    return float(lengths[0] + 2 * lengths[1] + 3 * lengths[2] + 4 * lengths[3]);
  }

  // Candidates 0 to 31 for the size of a range. The last is enough for any line.
  FK_HD float range_size(const GangPlan& plan, int candidate) const {
    const float fair = fmaxf(quick_divide(work(), float(plan.places)), float(plan.least_range));
    return candidate == 31 ? 0x1p31f : fair * (1 + float(candidate * candidate) / 1024);
  }

  struct Allotment {
    int32_t ranges[kGangWidth];

    FK_HD int32_t places() const {
      return ranges[0] + 2 * ranges[1] + 3 * ranges[2] + 4 * ranges[3];
    }
  };
  FK_HD Allotment allot(float range_size) const {
    Allotment found;
    FK_UNROLL
    for (int line = 0; line < kGangWidth; ++line)
      found.ranges[line] = int32_t(ceilf(quick_divide(float(lengths[line]), range_size)));
    return found;
  }

  // Whether dealing out the items would take no longer. It cuts less, and keeps more in L2.
  FK_HD bool favours_items(const KeySplit& split, const GangPlan& plan, float range_size) const {
    const float waves = ceilf(quick_divide(float(items) - 0.5f, float(plan.places)));
    const float mean = quick_divide(work(), float(fk::max(items, 1u)));
    const float dealt =
        fminf((waves - 1) * mean + float(longest_item), 0.9f * range_size + float(straggle));
    const int32_t cut = plan.item_cost + (split.parts.value() > 1 ? 0 : plan.combine_cost);
    return dealt <= 1.04f * range_size + float(cut);
  }
};

// One part of one unit. It may hold no keys.
struct Piece {
  SplitRequest request;
  int32_t kv_head, row_block;
  int32_t first_tile, end_tile;
  Slots slots;  // each of one unit's rows
  int32_t part;
};

// Walks one block's range.
class GangCursor {
 public:
  GangCursor() = default;

  // It has nothing to take until it has sought.
  FK_HD GangCursor(const Survey& survey, const Survey::Allotment& allotment, int place)
      : request_(INT32_MAX), gang_(0), begin_(0), range_(0), range_size_(0), width_(1), member_(0) {
    int32_t first_place = 0, ranges = 0;
    bool is_found = false;
    FK_UNROLL
    for (int width = kGangWidth; width > 0; --width) {
      if (is_found) continue;
      width_ = width;
      ranges = allotment.ranges[width - 1];
      is_found = place < first_place + width * ranges;
      if (!is_found) first_place += width * ranges;
    }
    const uint32_t index = place - first_place;
    range_ = over_width(index, width_);
    member_ = index - range_ * width_;
    first_slot_ = 2 * (first_place + member_ * ranges);
    if (is_found) range_size_ = ceil_div(survey.length(width_), ranges);
  }

  FK_HD int width() const { return width_; }

  // Whether the range begins among the `length` positions from `first`.
  FK_HD bool begins_in(uint32_t first, uint32_t length) const {
    return range_size_ > 0 && range_begin() - first < length;
  }

  // Goes to the gang in which the range begins, from a request that begins no later.
  // `agree` passes each loop's condition on; see uniform().
  template <class Agree>
  FK_HD void seek(const AttentionProblem& problem, const KeySplit& split, const GangPlan& plan,
                  int32_t request, int32_t begin, Agree agree) {
    for (request_ = request, begin_ = begin;; ++request_) {
      const Gangs gangs(problem, split, plan, problem.request(request_));
      const int32_t ahead = range_begin() - begin_;
      // One more than there are, in case the range begins in a later request.
      int32_t passed = 0, end = gangs.count(width_) + 1;
      for (gang_ = 0; agree(end - gang_ > 1);) {
        const int32_t middle = (gang_ + end) / 2, length = gangs.length(plan, width_, middle);
        if (length <= ahead) passed = length;
        (length <= ahead ? gang_ : end) = middle;
      }
      begin_ += passed;
      if (agree(gang_ < gangs.count(width_))) return;
    }
  }

  FK_HD bool has_more(const AttentionProblem& problem) const {
    return request_ < int32_t(problem.batch) && begin_ < range_begin() + range_size_;
  }

  FK_HD bool is_on_line(const KeySplit& split, const GangPlan& plan,
                        const SplitRequest& request) const {
    return Gangs::count(Gangs::units_of(plan, Gangs::rows_of(split, plan, request)), width_) > 0;
  }

  // The caller passes over requests that are not on the line.
  FK_HD bool is_inside_request() const { return gang_ > 0; }
  FK_HD int32_t request() const { return request_; }
  FK_HD void pass_over(int requests) { request_ += requests; }

  // Takes the next gang of the present request, which must be on the line. False if the range has
  // no part of it.
  FK_HD bool take(const AttentionProblem& problem, const KeySplit& split, const GangPlan& plan,
                  Piece& piece) {
    piece.request = problem.request(request_);
    const Gangs gangs(problem, split, plan, piece.request);
    const Gangs::Unit unit = gangs.unit(problem, plan, piece.request, width_, gang_, member_);
    piece.kv_head = unit.kv_head;
    piece.row_block = unit.row_block;
    piece.first_tile = plan.tile_keys.quotient(unit.keys.begin);
    piece.end_tile = plan.tile_keys.ceil_quotient(unit.keys.end);
    spare_registers();

    const Span span{
        begin_, begin_ + gangs.length(plan, width_, gang_ + 1) - gangs.length(plan, width_, gang_)};
    begin_ = span.end;
    if (++gang_ == gangs.count(width_)) gang_ = 0, ++request_;
    spare_registers();

    const Cut cut(span, piece.end_tile - piece.first_tile, range_size_, range_, plan.item_cost,
                  plan.snap);
    piece.end_tile = piece.first_tile + cut.end_tile;
    piece.first_tile += cut.first_tile;
    piece.slots = {first_slot_ + 2 * cut.first_range, cut.parts, 2};
    piece.part = range_ - cut.first_range;
    return uint32_t(piece.part) < uint32_t(cut.parts);
  }

 private:
  FK_HD int32_t range_begin() const { return range_ * range_size_; }

  int32_t request_, gang_, begin_;  // the next gang, and where its span begins
  int32_t range_, range_size_;
  int32_t width_, member_;
  int32_t first_slot_;  // of this member, in the line's first range
};

}  // namespace fatattn
