// What one MLA block works on: segment after segment of the batch's keys, for some rows.
#pragma once

#include "ops/attention/common/combiner.cuh"
#include "ops/attention/common/gang_scheduler.cuh"
#include "ops/attention/common/parking.cuh"
#include "ops/attention/common/tile_scheduler.cuh"
#include "ops/attention/mla/address.cuh"

namespace fatattn::kernels::mla {

struct Plan {
  TileScheduler scheduler;
  Work work;
  int first_row, rows;  // no rows: the block has finished
  bool has_more;
};

// It lives in shared memory.
struct MlaBlock : Plan {
  int32_t plain_end;  // no key before it is hidden from any row, or altered by the mask
  WideCombiner combiner;
  bool folds;           // see fold.cuh
  GangScheduler gangs;  // in place of the scheduler, if the plan has places
  bool counts_gangs;
  Piece piece;
  Plan next;

  FK_DEVICE KeyRange<int32_t> keys() const { return work.segment.keys; }

  // Rows past the end repeat the last one, and are never written.
  FK_DEVICE QueryHead row(const MlaConfig& config, int index) const {
    const int32_t packed = first_row + fk::min(index, rows - 1);
    return {config.group.quotient(packed), config.group.remainder(packed)};
  }

  FK_DEVICE int32_t key_end(const MlaParams& params, int index) const {
    const int32_t own = row(params.config, index).query;
    return fk::min(params.problem.visible(work.request, own, own).end, keys().end);
  }

  // An early plan may find it stale.
  FK_DEVICE int32_t find_plain_end(const MlaParams& params) const {
    const int32_t end = key_end(params, 0);
    if (!FK_RARELY(params.problem.mask)) return end;
    return fk::min(
        end, UncachedLoad::from<int32_t>(stepped(params.config.plain_ends, work.request.index, 4)));
  }

  FK_DEVICE RowAddress query(const MlaParams& params, int index) const {
    const auto [own, head] = row(params.config, index);
    const int32_t token = work.request.first_query + own;
    return {params.problem.q.at(work.request.index, token, head),
            params.config.q_rope.at(work.request.index, token, head)};
  }

  // In slot zero.
  FK_DEVICE float* record(const MlaParams& params, int index) const {
    const int first = params.config.places ? 0 : first_row;
    return params.split.record(params.problem, 0, first + fk::min(index, rows - 1));
  }

  FK_DEVICE float* record_of(const MlaParams& params, int part, int index) const {
    return params.split.in_slot(record(params, index), work.segment.slots[part]);
  }

  FK_DEVICE RowTarget target(const MlaParams& params, int index) const {
    const auto [query, head] = row(params.config, index);
    return {params.problem, work.request, query, head, -kInfinity};
  }

  FK_DEVICE ParkingRow parking(const MlaParams& params, int index, int first_channel) const {
    const Segment& segment = work.segment;
    const bool is_record = segment.slots.count > 1;
    void* row = target(params, index).out;
    if (is_record) row = record_of(params, segment.part, index);
    return {params.problem, row, is_record, first_channel, index < rows};
  }

  // The first warp must call this in every segment, best where it would wait anyway.
  FK_DEVICE void open_combiner(bool can_fold = false) {
    if (threadIdx.x == 0 && combiner.open_or_claim(can_fold)) folds = true;
  }

  // The whole block calls this first. It takes the first segment, from sm_90 while the kernel
  // before still runs, and returns when that one has ended.
  FK_DEVICE void start(const MlaParams& params) {
    const bool varies = params.problem.has_varying_lengths();
    bool is_early = kArch >= 90 && !params.config.places &&
                    (!varies || params.problem.batch <= kMostCachedRequests);
    const bool is_cached = is_early && varies;
    if (!is_early) wait_for_previous_kernel();
    if (is_cached) {
      update_cached_requests<UncachedLoad>(params.problem, cached_requests());
      __syncthreads();
    }
    if (FK_RARELY(params.config.places)) start_gangs(params);
    if (is_early && warp_id() > 0) prefetch_likely_keys(params, is_cached);
    const auto requests = [&](int32_t index) {
      return is_cached ? cached_requests()[index] : params.problem.request(index);
    };
#pragma unroll 1
    for (;; is_early = false) {
      if (warp_id() == 0) {
        TileScheduler fresh;
        fresh.start(params.problem, params.split, params.config.row_blocks.quotient(blockIdx.x),
                    requests);
        adopt(params, plan(params, fresh, requests));
      }
      __syncthreads();
      if (!is_early || prefetch_and_confirm(params, is_cached)) return;
    }
  }

  // The whole block calls this. `attend()` must write a segment's results or partial records.
  // The first warp must be in a caller that `plans`. The team is the whole block.
  template <bool kPlans, class Attend, class Team>
  FK_DEVICE void for_each_segment(const MlaParams& params, Attend attend, Team team) {
#pragma unroll 1
    while (uniform(rows) > 0) {
      attend();
      const bool is_planner = kPlans && uniform(has_more) && fresh_warp_id() == 0;
      if (is_planner) {  // while the others may still be writing results
        const Plan found =
            plan(params, scheduler, [&](int32_t index) { return params.problem.request(index); });
        if (fresh_lane_id() == 0) next = found;
      }
      if (uniform(work.segment.slots.count > 1 && !folds)) {
        const auto destination_of = [&](int index) {
          return Destination{record(params, index), target(params, index)};
        };
        combiner.combine(params.problem, params.split, work.segment.slots, destination_of, team);
      }
      if (!uniform(has_more)) return;
      team.sync();
      if (is_planner) adopt(params, next);
      team.sync();
    }
  }

 private:
  // An early plan keeps the batch's requests in shared memory, until the first loads.
  static constexpr int kCachedRequestsOffset = 2048, kMostCachedRequests = 512;

  static FK_DEVICE SplitRequest* cached_requests() {
    return reinterpret_cast<SplitRequest*>(shared_at(kCachedRequestsOffset));
  }

  // While the first warp plans, the others fetch to L2 the first keys that an even batch would give
  // this block.
  static FK_DEVICE void prefetch_likely_keys(const MlaParams& params, bool is_cached) {
    const auto& [problem, split, config] = params;
    const int32_t batch = int32_t(problem.batch), range = config.row_blocks.quotient(blockIdx.x);
    const uint32_t place = split.is_stream_k ? range * batch : range;
    const int32_t index = fk::min(split.parts.quotient(place), batch - 1);
    const int32_t keys = is_cached ? cached_requests()[index].keys : int32_t(problem.max_keys);
    const float share =
        quick_divide(float(split.parts.remainder(place)), float(split.parts.value()));
    const int own = threadIdx.x - kWarpSize;
    const int32_t key = int32_t(share * float(keys)) / kTileKeys * kTileKeys + own;
    const bool is_wanted = own < config.prefetch_keys && key < keys;
    const char* entry = problem.page_table.entry(config.page_size.quotient(key), index);
    const uint32_t page = is_wanted && problem.page_table ? UncachedLoad::from<uint32_t>(entry) : 0;
    KeyPlace::of(params, index, key, page).address(params).prefetch_if(is_wanted);
  }

  // Fetches the first segment's queries to L2, and then waits for the kernel before.
  // False if that one changed what the plan was made from.
  FK_DEVICE bool prefetch_and_confirm(const MlaParams& params, bool is_cached) const {
    const auto& [problem, split, config] = params;
    const int thread = threadIdx.x;
    const int32_t key = keys().begin + thread;
    const bool has_key = rows > 0 && key < keys().end;
    const bool has_page = has_key && problem.page_table;
    const char* entry =
        problem.page_table.entry(config.page_size.quotient(key), work.request.index);
    query(params, thread).prefetch_if(thread < rows);
    wait_for_previous_kernel();
    if (has_page) prefetch_to_l1(entry);
    const bool has_changed =
        is_cached && update_cached_requests<PlainLoad>(problem, cached_requests());
    const bool is_stale =
        FK_RARELY(problem.mask) && rows > 0 && plain_end != find_plain_end(params);
    return !sync_and_any(has_changed || is_stale);
  }

  // Finds the next segment in which this block has rows.
  template <class Requests>
  FK_DEVICE Plan plan(const MlaParams& params, TileScheduler from, Requests requests) {
    const auto& [problem, split, config] = params;
    const int own_first_row = config.row_blocks.remainder(blockIdx.x) * config.block_rows.value();
    Plan found{from, {}, 0, 0, false};
    if (FK_RARELY(config.places)) {
      take_piece(params, found);
      return found;
    }
#pragma unroll 1
    while (found.rows == 0 && found.scheduler.has_more(problem)) {
      if (!found.scheduler.take(problem, split, requests, found.work)) continue;
      const auto own = found.work.rows(problem.heads, own_first_row, config.block_rows.value());
      found.first_row = own.first;
      found.rows = own.count;
    }
    found.has_more = found.scheduler.has_more(problem);
    return found;
  }

  // If each gang can have blocks to itself and none is much longer than a range, it is left whole.
  FK_DEVICE void start_gangs(const MlaParams& params) {
    auto* reports = reinterpret_cast<GangScheduler::Report*>(cached_requests());
    bool counts = false;
    const auto declines = [&](const Survey& all, float range_size, bool overflows) {
      return !counts && !overflows && all.items <= uint32_t(params.config.places) &&
             all.favours_items(params.split, params.config, range_size);
    };
#pragma unroll 1
    for (bool has_started = false; !uniform(has_started); counts = true) {
      has_started = gangs.start(params.problem, params.split, params.config.counting_if(counts),
                                blockIdx.x, reports, WholeBlock{}, declines);
      if (threadIdx.x == 0) counts_gangs = counts;
      __syncthreads();
    }
  }

  FK_DEVICE void take_piece(const MlaParams& params, Plan& found) {
    const auto& [problem, split, config] = params;
    if (!gangs.take(problem, split, config.counting_if(counts_gangs), piece)) return;
    found.has_more = gangs.has_more(problem);
    found.first_row = piece.row_block * config.block_rows.value();
    found.rows =
        fk::min(piece.request.queries * problem.heads - found.first_row, config.block_rows.value());
    const int32_t last_query = config.group.quotient(found.first_row + found.rows - 1);
    const int32_t end = problem.visible(piece.request, last_query, last_query).end;
    const int32_t tile_keys = config.tile_keys.value();
    found.work.request = piece.request;
    found.work.segment = {{piece.first_tile * tile_keys, fk::min(piece.end_tile * tile_keys, end)},
                          piece.slots,
                          piece.part};
  }

  FK_DEVICE void adopt(const MlaParams& params, const Plan& found) {
    __syncwarp();
    if (lane_id() != 0) return;
    static_cast<Plan&>(*this) = found;
    if (rows == 0) return;
    folds = false;
    plain_end = find_plain_end(params);
    const Segment& segment = found.work.segment;
    combiner = WideCombiner(params.problem, params.split, segment.slots, record(params, 0),
                            segment.part, segment.slots.count, rows);
  }
};

}  // namespace fatattn::kernels::mla
