// Gathering on mma.sync, for sixteen rows. Teams take tiles in turn, and join their sums at the
// end.
#pragma once

#include "ops/gather/attend/mma_team.cuh"

namespace fatattn::kernels::gather {

struct GatherMmaHeader {
  PartQueue queue;
  int run;
  Barrier all_came;

  // One thread calls this before the block syncs.
  FK_DEVICE void open() {
    run = 0;
    all_came.init(blockDim.x);
  }

  // racecheck loses track of __syncthreads once teams have passed unequal counts of their own
  // barriers. Before sm_90, a wait for an mbarrier would spin.
  FK_DEVICE void sync() {
    if constexpr (kArch >= 90) {
      all_came.arrive_and_wait();
    } else {
      __syncthreads();
    }
  }
};
static_assert(sizeof(GatherMmaHeader) <= kGatherMmaHeaderBytes);

template <Type kFormat, bool kIsBf16>
class GatherMma {
 public:
  FK_DEVICE explicit GatherMma(const GatherParams& params) : params_(params) {}

  static FK_DEVICE GatherMmaHeader& header() {
    return *reinterpret_cast<GatherMmaHeader*>(shared_at(0));
  }
  static FK_DEVICE char* end_of_memory() { return stages_of(teams()); }

  // A long part goes in runs; see longest_sum. Their sums wait in two slots by turns. This takes
  // the next run, and gives whether it was the last.
  FK_DEVICE bool attend(const GatherPart& part) {
    const auto start_of = [&](int later) {
      const int run = header().run + later;
      return uniform(fk::min(part.begin + run * teams() * longest_sum(kIsBf16), part.end));
    };
    add_up(part, start_of(0), start_of(1), [] { header().sync(); });
    const int run = uniform(header().run);
    const bool is_last = start_of(1) == uniform(part.end);
    header().sync();
    finish(part, run, is_last);
    if (threadIdx.x == 0) header().run = is_last ? 0 : run + 1;
    header().sync();
    return is_last;
  }

  // Gives each of a short part's rows, once `prepare` has run.
  template <class Prepare, class Action>
  FK_DEVICE void attend_in_one_run(const GatherPart& part, Prepare prepare, Action action) {
    add_up(part, uniform(part.begin), uniform(part.end), [] { __syncthreads(); });
    header().sync();
    prepare();
    for_each_row(part, [&](int row) { action(joined(row), row); });
  }

 private:
  using Row = WarpRow<kLatentDim / 128>;
  static constexpr int kKeys = kGatherMmaKeys, kSumsPitch = kLatentDim + 16;
  static constexpr int kStages = gather_stages(kFormat), kStageBytes = gather_stage_bytes(kFormat);
  static_assert(kGatherMmaRows * kSumsPitch * 4 <= kStages * kStageBytes);

  static FK_DEVICE int teams() { return fresh_thread_count() / kGatherTeamThreads; }
  static FK_DEVICE char* stages_of(int team) {
    return shared_at(kGatherMmaHeaderBytes + team * gather_team_bytes(kFormat));
  }
  static FK_DEVICE TeamMemory& memory_of(int team) {
    return *reinterpret_cast<TeamMemory*>(stages_of(team) + kStages * kStageBytes);
  }
  static FK_DEVICE float* sums_of(int team, int row) {
    return reinterpret_cast<float*>(stages_of(team)) + row * kSumsPitch;
  }
  FK_DEVICE void sync_team() const { sync_at(1 + team_, kGatherTeamThreads); }

  template <class Sync>
  FK_DEVICE void add_up(const GatherPart& part, int begin, int end, Sync sync_block) {
    const GatherProblem& problem = params_.problem;
    const int step = teams() * kKeys;
    int key = begin + team_ * kKeys;
    TileLoader<kFormat> loader(params_, part, stages_of(team_), key, step);
    static_assert(sizeof(StagedQueries) <= kStageBytes);
    auto& queries = *reinterpret_cast<StagedQueries*>(stages_of(0) + (kStages - 1) * kStageBytes);
    queries.fill<QueryRow<kFormat, kIsBf16>>(problem, part);
#pragma unroll 1
    for (int ahead = 0; ahead < kStages - 1; ++ahead) loader.load_next(key + ahead * step < end);
    TileWeigher<kFormat, kIsBf16> weigher(problem, part);
    TileAdder<kFormat, kIsBf16> adder(warp_);
    sync_block();
    const TileScorer<kFormat, kIsBf16> scorer(problem, queries, warp_);
    sync_block();

    TeamMemory& memory = memory_of(team_);
#pragma unroll 1
    for (int stage = 0; key < end; key += step, stage = stage + 1 == kStages ? 0 : stage + 1) {
      const RawTile<kFormat> tile{stages_of(team_) + stage * kStageBytes};
      wait_for_copies<kStages - 2>();
      sync_team();
      loader.load_next(key + (kStages - 1) * step < end);
      scorer.score(tile, memory);
      adder.compare_scales(tile, memory);
      sync_team();
      weigher.weigh(tile, key, memory);
      sync_team();
      adder.add(tile, memory);
    }

    weigher.finish(memory);
    sync_team();
#pragma unroll
    for (int row = 0; row < 2; ++row)
      adder.write(row, problem.k_scale.at(0), memory,
                  sums_of(team_, fresh_lane_id() / 4 + 8 * row));
  }

  // The teams' sums of a row, with a reference of at least `least`.
  static FK_DEVICE Row joined(int row, float least = kLowestFloat) {
    const SoftmaxState first = memory_of(0).states[row], last = memory_of(teams() - 1).states[row];
    static_assert(kMostGatherTeams == 2);
    Row total{{fmaxf(fmaxf(first.reference, last.reference), least), 0}};
    total.add(first, sums_of(0, row));
    if (teams() > 1) total.add(last, sums_of(1, row));
    return total;
  }

  template <class Action>
  static FK_DEVICE void for_each_row(const GatherPart& part, Action action) {
#pragma unroll 1
    for (int row = fresh_warp_id(), rows = uniform(part.rows); row < rows; row += warp_count())
      action(row);
  }

  // Each way has a loop of its own, since a small call would feel the others' preparations.
  FK_DEVICE void finish(const GatherPart& part, int run, bool is_last) const {
    if (run == 0 && is_last && uniform(part.parts) > 1)
      return for_each_row(
          part, [&](int row) { joined(row).save(own_record(params_, part, row), kLatentDim); });
    for_each_row(part, [&](int row) {
      const float* parked = params_.record(blockIdx.x, kParkingSlot + (run + 1) % 2, row);
      const SoftmaxState before =
          run ? *reinterpret_cast<const SoftmaxState*>(parked + kLatentDim) : SoftmaxState{};
      Row total = joined(row, before.reference);
      if (FK_RARELY(run > 0)) total.add(before, parked);
      if (is_last) return total.store(params_, part, row);
      total.save(params_.record(blockIdx.x, kParkingSlot + run % 2, row), kLatentDim);
    });
  }

  const GatherParams& params_;
  const uint32_t team_ = uint32_t(fresh_warp_id()) / kGatherTeamWarps,
                 warp_ = uint32_t(fresh_warp_id()) % kGatherTeamWarps;
};

}  // namespace fatattn::kernels::gather
