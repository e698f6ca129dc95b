// Finds a block's range of gangs from lengths that only the device knows. See gangs.h.
#pragma once

#include "ops/attention/common/gangs.h"
#include "ops/attention/common/team.cuh"

namespace fatattn::kernels {

// It lives in shared memory. Every block surveys the whole batch, and all come to the same plan.
class GangScheduler {
 public:
  // What each warp leaves in shared memory during the start.
  struct alignas(16) Report {
    Survey survey;
    uint32_t coarse_work;  // offsets that run backwards can make the other sums overflow
  };

  // The whole team calls this, and must sync before any warp takes. False if
  // `declines(survey, range_size, overflows)`; with an overflow and no other way, it takes nothing.
  template <class Team, class Declines>
  FK_DEVICE bool start(const AttentionProblem& problem, const KeySplit& split, const GangPlan& plan,
                       int place, Report* reports, Team team, Declines declines) {
    const int32_t batch = int32_t(problem.batch),
                  run = ceil_div(uint32_t(batch), team.warps() * kWarpSize);
    const int warp = team.warp();
    const int32_t first = (warp * kWarpSize + lane_id()) * run;
    Report own{};
#pragma unroll 1
    for (int32_t i = 0; i < run && warp * kWarpSize * run < batch; ++i) {
      SplitRequest request = problem.request(fk::min(first + i, batch - 1));
      if (first + i >= batch) request.queries = 0;
      own.coarse_work = fk::min(own.coarse_work + own.survey.add(problem, split, plan, request),
                                Survey::kMostWork);
    }
    own.coarse_work >>= kCoarseBits;
    Report others = over_lanes(own);
    if (lane_id() == 0) reports[warp] = others;
    team.sync();
    others = lane_id() < team.warps() ? reports[lane_id()] : Report{};
    const auto [all, coarse_work] = over_lanes(others);

    const float candidate = all.range_size(plan, lane_id());
    const unsigned fitting = __ballot_sync(kAllLanes, all.allot(candidate).places() <= plan.places);
    const float range_size = __shfl_sync(kAllLanes, candidate, __ffs(fitting) - 1);
    const bool overflows = coarse_work >= Survey::kMostWork >> kCoarseBits;
    if (uniform(declines(all, range_size, overflows))) return false;

    GangCursor cursor(all, all.allot(range_size), place);
    const uint32_t length = own.survey.length(cursor.width());
    const uint32_t begin =
        lanes_total(lane_id() < warp ? others.survey.length(cursor.width()) : 0) +
        lanes_prefix_sum(length) - length;
    const bool has_range = !overflows && cursor.begins_in(0, all.length(cursor.width()));
    const unsigned finder = __ballot_sync(kAllLanes, has_range && cursor.begins_in(begin, length));
    if (uniform(finder)) {
      cursor.seek(problem, split, plan, __shfl_sync(kAllLanes, first, __ffs(finder) - 1),
                  __shfl_sync(kAllLanes, begin, __ffs(finder) - 1),
                  [](bool value) { return uniform(value); });
    }
    if (lane_id() == 0 && (has_range ? finder : warp == 0)) cursor_ = cursor, is_placed_ = true;
    return true;
  }

  FK_DEVICE bool has_more(const AttentionProblem& problem) const {
    return cursor_.has_more(problem);
  }

  // A whole warp calls this. `piece` is in shared memory too. False if there are no more.
  FK_DEVICE bool take(const AttentionProblem& problem, const KeySplit& split, const GangPlan& plan,
                      Piece& piece) {
    const int32_t last = int32_t(problem.batch) - 1;
#pragma unroll 1
    while (uniform(cursor_.has_more(problem))) {
      unsigned found = 1;
      if (!uniform(is_placed_)) {
        const int32_t index = cursor_.request() + fresh_lane_id();
        found = __ballot_sync(
            kAllLanes,
            index <= last & cursor_.is_on_line(split, plan, problem.request(fk::min(index, last))));
      }
      __syncwarp();
      bool is_taken = false;
      if (fresh_lane_id() == 0) {
        cursor_.pass_over(found ? __ffs(found) - 1 : kWarpSize);
        is_taken = found && cursor_.take(problem, split, plan, piece);
        is_placed_ = cursor_.is_inside_request();
      }
      __syncwarp();
      if (uniform(is_taken)) return true;
    }
    return false;
  }

 private:
  static constexpr int kCoarseBits = 10;

  static FK_DEVICE Report over_lanes(const Report& own) {
    struct Fields {
      uint32_t at[Survey::kFields + 1];
    };
    auto fields = bit_cast<Fields>(own);
#pragma unroll
    for (int i = 0; i <= Survey::kFields; ++i) {
      const bool is_sum = i < Survey::kSums || i == Survey::kFields;
      fields.at[i] = is_sum ? lanes_total(fields.at[i]) : lanes_greatest(fields.at[i]);
    }
    return bit_cast<Report>(fields);
  }

  GangCursor cursor_;
  bool is_placed_;  // the cursor's request is known to be on its line
};

}  // namespace fatattn::kernels
