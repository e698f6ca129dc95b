// Gives a block its work: items that are dealt out in turn, or its range of gangs if the lengths on
// the device make that quicker.
#pragma once

#include "fatkernels/ptx/atomic.cuh"
#include "ops/attention/common/combiner.cuh"
#include "ops/attention/common/gang_scheduler.cuh"
#include "ops/attention/prefill/params.h"

namespace fatattn::kernels::prefill {

// It lives in shared memory.
class Scheduler {
 public:
  // The whole block calls this, and must then sync. `scratch` is free shared memory.
  FK_DEVICE void start(const PrefillParams& params, char* scratch) {
    const auto& [problem, split, config] = params;
    bool takes_gangs = false;
    if (config.places) {
      if (problem.has_varying_lengths()) wait_for_previous_kernel();
      takes_gangs =
          gangs_.start<true>(problem, split, config, config.value_blocks.quotient(blockIdx.x),
                             reinterpret_cast<GangScheduler::Report*>(scratch));
    }
    if (threadIdx.x == 0) item_ = takes_gangs ? kNoItems : kBeforeFirst;
  }

  // One warp calls this. Work with no rows is the last.
  FK_DEVICE void next(const PrefillParams& params, PrefillWork& work) {
    if (uniform(item_) == kNoItems) return next_piece(params, work);
#pragma unroll 1
    for (bool is_done = false; !is_done;) {
      const int item = draw(params.config);
      __syncwarp();
      if (fresh_lane_id() == 0) {
        item_ = item;
        work.rows = 0;
        is_done = item >= params.config.items || work.find(params, item);
      }
      __syncwarp();
      is_done = uniform(is_done);
    }
  }

 private:
  static constexpr int kBeforeFirst = -1, kNoItems = -2;
  static constexpr uint64_t kTag = 0xffe3'ffc9'7fd0'0000;  // a NaN in every float

  // A block's first item is its own number, and it draws the others. The workspace may hold
  // anything, so the count is valid only under a tag, which the first block to come sets and the
  // last draw clears.
  FK_DEVICE int draw(const PrefillConfig& config) const {
    const int last = uniform(item_);
    if (last == kBeforeFirst) return blockIdx.x;
    if (!config.counter) return last + gridDim.x;
    wait_for_previous_kernel();
    int drawn = 0;
    if (fresh_lane_id() == 0) {
      if (last == blockIdx.x) {
        const uint64_t word = load_relaxed(config.counter);
        if (word >> kCounterBits != kTag >> kCounterBits)
          compare_and_swap(config.counter, word, kTag);
      }
      drawn = int(atomicAdd(as_atomic(config.counter), 1) - kTag);
      if (drawn == config.items - 1) clear(config.counter);
    }
    return gridDim.x + uniform(drawn);
  }

  FK_DEVICE void next_piece(const PrefillParams& params, PrefillWork& work) {
    const bool exists = gangs_.take(params.problem, params.split, params.config);
    if (fresh_lane_id() == 0) {
      work.rows = 0;
      if (exists)
        work.adopt(params, gangs_.piece(), params.config.value_blocks.remainder(blockIdx.x));
    }
    __syncwarp();
  }

  GangScheduler gangs_;
  int item_;  // the latest
};

// For work that is one of several parts. It lives in shared memory.
class PartCombiner {
 public:
  // The team's first warp calls this before the work starts.
  FK_DEVICE void open(const PrefillParams& params, const PrefillWork& work, int warps) {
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
      own.open(own.peek());
    }
    __syncwarp();
  }

  template <class Team>
  FK_DEVICE void combine(const PrefillParams& params, const PrefillWork& work, Team team) {
    const AttentionProblem& problem = params.problem;
    const auto destination_of = [&](int row) {
      const auto [query, head] = work.row(params.config, row);
      return Destination{work.record(params, row),
                         {problem, work.request, query, head, problem.sinks.at(head)}};
    };
    combiner_.combine(problem, work.split(params), work.slots, destination_of, team);
    team.sync();  // before it is opened again
  }

 private:
  WideCombiner combiner_;
};

}  // namespace fatattn::kernels::prefill
