// Gives a block its work: items that are dealt out in turn, or its range of gangs if the lengths on
// the device make that quicker.
#pragma once

#include "fatkernels/ptx/atomic.cuh"
#include "fatkernels/ptx/cluster.cuh"
#include "ops/attention/common/combiner.cuh"
#include "ops/attention/common/gang_scheduler.cuh"
#include "ops/attention/prefill/params.h"

namespace fatattn::kernels::prefill {

// A launch for keys that spill; see slabs.h.
FK_DEVICE bool is_needless(const PrefillConfig& config) {
  if (!FK_RARELY(config.has_spilled != nullptr)) return false;
  wait_for_previous_kernel();
  return !uniform(*config.has_spilled);
}

// Through which the first block of a pair tells the second what it drew.
class ItemMailbox {
 public:
  FK_DEVICE void init() {
    mailbox_.init();
    phase_ = 0;
  }

  // A whole warp of each block calls this.
  FK_DEVICE int first_blocks(int number) {
    const int phase = uniform(phase_);
    mailbox_.open(sizeof mail_);
    mailbox_.wait_until_open(phase);
    mailbox_.send_if(fresh_lane_id() == 0, &mail_, int2{number, 0});
    mailbox_.wait_until_full(phase);
    if (fresh_lane_id() == 0) phase_ = phase ^ 1;
    return uniform(rank_in_pair() ? mail_.x : number);
  }

 private:
  Mailbox mailbox_;
  int2 mail_;
  int phase_;
};

// It lives in shared memory.
class Scheduler {
 public:
  // If the plan has places, a team calls this. `scratch` is shared memory that is still free.
  template <class Team>
  FK_DEVICE void survey(const PrefillParams& params, char* scratch, Team team) {
    const auto& [problem, split, config] = params;
    const bool takes_gangs = gangs_.start(
        problem, split, config, config.value_blocks.quotient(blockIdx.x),
        reinterpret_cast<GangScheduler::Report*>(scratch), team,
        [&](const Survey& all, float range_size, bool overflows) {
          return overflows || all.favours_items(params.split, params.config, range_size);
        });
    if (team.warp() == 0 && fresh_lane_id() == 0) takes_gangs_ = takes_gangs;
  }

  // One warp calls this. Work with no rows is the last. So that an even batch does not wait for the
  // survey, it finds its first item before it calls `await_survey()`.
  template <bool kCuts, bool kIsPaired = false, class Await>
  FK_DEVICE void next(const PrefillParams& params, bool is_first, PrefillWork& work,
                      Await await_survey, ItemMailbox* mailbox = nullptr) {
    const auto& [problem, split, config] = params;
    const auto takes_gangs = [&] { return kCuts && params.config.places && uniform(takes_gangs_); };
    Piece in_registers{};
    Piece& piece = kCuts ? piece_ : in_registers;
    bool exists;
    int number;
#pragma unroll 1
    for (;; is_first = false) {
      if (FK_RARELY(!is_first && takes_gangs())) {
        number = blockIdx.x;
        exists = gangs_.take(problem, split, config, piece);
        break;
      }
      number = is_first ? blockIdx.x : draw<kIsPaired>(config, mailbox);
      __syncwarp();
      exists = false;
      if (fresh_lane_id() == 0) {
        item_ = number;
        exists = number < config.items && PrefillWork::find<kCuts>(params, number, piece);
      }
      __syncwarp();
      exists = uniform(exists);
      if (kCuts && is_first && config.places) await_survey();
      if ((exists || number >= config.items) && !takes_gangs()) break;
    }
    if (fresh_lane_id() == 0) {
      work.rows = 0;
      if (exists) work.adopt(params, piece, config.value_blocks.remainder(number));
    }
    __syncwarp();
  }

 private:
  static constexpr uint64_t kTag = 0xffe3'ffc9'7fd0'0000;  // a NaN in every float

  // A block's first item is its own number, and it draws the others. The workspace may hold
  // anything, so the count is valid only under a tag, which the first block to come sets and the
  // last draw clears.
  template <bool kIsPaired>
  FK_DEVICE int draw(const PrefillConfig& config, ItemMailbox* mailbox) const {
    constexpr int kStep = kIsPaired ? 2 : 1;
    const int last = uniform(item_);
    if (!config.counter) return last + gridDim.x;
    wait_for_previous_kernel();
    int drawn = 0;
    if (fresh_lane_id() == 0 && !(kIsPaired && rank_in_pair())) {
      if (last == blockIdx.x) {
        const uint64_t word = load_relaxed(config.counter);
        if (word >> kCounterBits != kTag >> kCounterBits)
          compare_and_swap(config.counter, word, kTag);
      }
      drawn = int(atomicAdd(as_atomic(config.counter), kStep) - kTag);
      if (drawn == config.items - kStep) clear(config.counter);
    }
    if constexpr (kIsPaired) drawn = mailbox->first_blocks(drawn) + rank_in_pair();
    return gridDim.x + uniform(drawn);
  }

  GangScheduler gangs_;
  Piece piece_;
  int item_;  // the latest
  bool takes_gangs_;
};

// For work that is one of several parts. It lives in shared memory.
class PartCombiner {
 public:
  // The team's first warp calls this before the work starts.
  FK_DEVICE void open(const PrefillParams& params, const PrefillWork& work, int warps,
                      bool can_fold = false) {
    const int blocks = params.config.value_blocks.value();
    const WideCombiner own{params.problem,
                           work.split(params),
                           work.slots,
                           work.record(params, 0),
                           work.part * blocks + work.value_block,
                           work.slots.count * blocks,
                           work.rows,
                           warps};
    if (fresh_lane_id() == 0) {
      combiner_ = own;
      folds_ = own.open_or_claim(can_fold);
    }
    __syncwarp();
  }

  // The team must have synced since it was opened.
  FK_DEVICE bool folds() const { return uniform(folds_); }

  template <bool kMayFold, class Team>
  FK_DEVICE void combine(const PrefillParams& params, const PrefillWork& work, Team team) {
    const AttentionProblem& problem = params.problem;
    const auto destination_of = [&](int row) {
      const auto [query, head] = work.row(params.config, row);
      return Destination{work.record(params, row),
                         {problem, work.request, query, head, problem.sinks.at(head)}};
    };
    if (!kMayFold || !folds())
      combiner_.combine(problem, work.split(params), work.slots, destination_of, team);
    team.sync();  // before it is opened again
  }

 private:
  WideCombiner combiner_;
  bool folds_;
};

}  // namespace fatattn::kernels::prefill
