// The parts that a block works through, and where their rows go.
#pragma once

#include "common/line.cuh"
#include "fatkernels/ptx/barrier.cuh"
#include "ops/attention/common/partial.cuh"
#include "ops/gather/attend/params.h"

namespace fatattn::kernels::gather {

// See fresh_lane_id.
FK_DEVICE int fresh_block_id() {
  int block;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
  return block;
}

FK_DEVICE int own_gang(const GatherParams& params) {
  return params.config.gang_size.quotient(fresh_block_id());
}

// Keeps a value in its register. The compiler would rather read a special one again, which waits in
// the same queue as shared memory.
FK_DEVICE int held(int value) { return __shfl_sync(kAllLanes, value, lane_id()); }

FK_DEVICE int slot_of(const GatherParams& params, const GatherPart& part) {
  return own_gang(params) == part.first_gang ? kFirstPartSlot : kLaterPartSlot;
}

FK_DEVICE void prefetch_early_inputs(const GatherParams& params) {
#pragma unroll
  for (const EarlyInput& input : params.config.early) input.prefetch();
}

// Some at a time, in shared memory.
struct PartQueue {
  static constexpr int kCapacity = 8;

  GatherPart parts[kCapacity];
  int count, taken;  // here, and so far; registers are too scarce for them
  bool has_more;

  // One warp calls this.
  FK_DEVICE void fill(const GatherParams& params) {
    if (params.config.has_even_parts) return fill_with_even_part(params);
    fill_from_line(params);
  }

  // As a call, none of it is hoisted into registers that the main loop needs.
  __device__ __noinline__ void fill_from_line(const GatherParams& params) {
    const int first = taken;
    GatherPart part{};
    const bool exists = params.problem.has_lists ? find_listed(params, first + lane_id(), part)
                                                 : find_dense(params, first, part);
    const bool is_kept = exists && lane_id() < kCapacity && part.rows > 0;
    const uint32_t kept = __ballot_sync(kAllLanes, is_kept);
    __syncwarp();
    if (is_kept) parts[__popc(kept & ((1u << lane_id()) - 1))] = part;
    if (lane_id() == kCapacity) {
      count = __popc(kept);
      has_more = exists;
      taken = first + kCapacity;
    }
  }

  // The same in few instructions, where every gang has one even part.
  FK_DEVICE void fill_with_even_part(const GatherParams& params) {
    const GatherConfig& config = params.config;
    const int32_t gang = own_gang(params), unit = config.even_parts.quotient(gang);
    const int32_t all = config.even_parts.value(), index = gang - unit * all;
    const float share = fast_reciprocal(float(all));
    GatherPart part = params.problem.listed_part(config.units_per_query.quotient(unit));
    narrow(
        params, config.units_per_query.remainder(unit),
        {gang - index, all, float(index) * share, index + 1 == all ? 1 : float(index + 1) * share},
        part);
    if (lane_id() != 0) return;
    parts[0] = part;
    count = part.rows > 0;
    has_more = false;
  }

  // The whole block calls this.
  template <bool kMayFill = true, class Action, class Sync>
  FK_DEVICE void for_each_batch(const GatherParams& params, Action action, Sync sync) {
    if (kMayFill && threadIdx.x == 0) taken = 0;
    __syncwarp();
    if (kMayFill && fresh_warp_id() > 0) {
      if (threadIdx.x - kWarpSize < sizeof(CutParts) / 16)
        reinterpret_cast<uint4*>(params.cut_parts + blockIdx.x)[threadIdx.x - kWarpSize] = {};
      prefetch_early_inputs(params);
    }
#pragma unroll 1
    while (true) {
      if (kMayFill && fresh_warp_id() == 0) fill(params);
      sync();
      if (kMayFill && fresh_warp_id() == 1) leave_cut_parts(params);
      action();
      if (!uniform(has_more)) return;
      sync();
    }
  }

  // For warpgroups with roles of their own, which may not share a __syncthreads. `action` takes a
  // part's index. Only the first role fills.
  template <bool kMayFill, class Action>
  FK_DEVICE void for_each_in_role(const GatherParams& params, Barrier& all_came, Action action) {
    const auto take_all = [&] {
#pragma unroll 1
      for (int index = 0; index < uniform(count); ++index) action(index);
    };
    for_each_batch<kMayFill>(params, take_all, [&] { all_came.arrive_and_wait(); });
  }

  // `action` gives whether it is done with the part.
  template <class Action, class Sync>
  FK_DEVICE void for_each(const GatherParams& params, Action action, Sync sync) {
    const auto take_all = [&] {
#pragma unroll 1
      for (int index = 0; index < uniform(count);) index += action(parts[index]);
    };
    for_each_batch(params, take_all, sync);
  }

 private:
  FK_DEVICE void leave_cut_parts(const GatherParams& params) const {
    const GatherPart& part = parts[fresh_lane_id() % kCapacity];
    if (fresh_lane_id() < count && part.parts > 1)
      params.cut_parts[fresh_block_id()].in_slot[slot_of(params, part)] = part;
  }

  // Narrows all of a query's or a request's rows and keys to this block's.
  static FK_DEVICE void narrow(const GatherParams& params, int32_t unit, Portion portion,
                               GatherPart& part) {
    const GatherConfig& config = params.config;
    const int32_t member = config.gang_size.remainder(fresh_block_id()), keys = part.end;
    part.first_row = (unit * config.gang_size.value() + member) * config.block_rows;
    part.rows = fk::min(part.rows - part.first_row, config.block_rows);
    part.begin = Portion::key_at(portion.begin, keys, config.grain);
    part.end = Portion::key_at(portion.end, keys, config.grain);
    part.first_gang = portion.first_gang;
    part.parts = portion.parts;
  }

  static FK_DEVICE bool find_listed(const GatherParams& params, int index, GatherPart& part) {
    const GatherConfig& config = params.config;
    const int32_t gang = own_gang(params), cost = config.listed.cost;
    int32_t unit = gang + index * config.plan.gangs, end = config.listed.units;
    Portion portion{gang, 1, 0, 1};
    if (cost) {
      const Line::Units own = config.listed_line.units_of(gang, config.listed);
      unit = own.begin + index;
      end = own.end;
      portion = config.listed_line.portion(gang, unit * cost, cost);
    }
    // Spare lanes repeat a unit, and so read nothing more.
    const int32_t own = unit < end && lane_id() < kCapacity ? unit : 0;
    part = params.problem.listed_part(config.units_per_query.quotient(own));
    narrow(params, config.units_per_query.remainder(own), portion, part);
    return unit < end;
  }

  static FK_DEVICE bool find_dense(const GatherParams& params, int first, GatherPart& part) {
    const GatherProblem& problem = params.problem;
    const Divisor& unit_rows = params.config.unit_rows;
    const Piece piece = find_piece(
        params.config.plan, own_gang(params), first, int32_t(problem.batch), [&](int32_t index) {
          const Request<int32_t> request = problem.dense_request(index);
          const int32_t hidden = problem.window_right ? 0 : request.queries / 2;
          return Demand{unit_rows.ceil_quotient(request.queries * problem.heads),
                        fk::max(request.keys - hidden, 0)};
        });
    if (problem.batch == 0) return false;
    const Request<int32_t> request = problem.dense_request(fk::max(piece.request, 0));
    const int32_t unit = piece.folded_unit();
    part = problem.dense_part(request);
    const int32_t last_row = fk::min((unit + 1) * unit_rows.value(), part.rows) - 1;
    part.end = fk::clamp(problem.end_for(part, last_row), 0, request.keys);
    narrow(params, unit, piece.portion, part);
    return piece.request >= 0;
  }
};

// On wgmma, a part with no keys has a tile too, all skipped.
FK_DEVICE int tiles_of(const GatherPart& part, uint32_t tile_keys) {
  return uniform(fk::max(int(ceil_div(uint32_t(part.end - part.begin), tile_keys)), 1));
}

// For a Lookahead. `key_of` gives a lane's key in a tile.
template <class KeyOf>
struct PartKeys {
  const GatherProblem& problem;
  const GatherPart& part;
  KeyOf key_of;

  // Choosing a source lane by lane takes slow reads of the parameters.
  FK_DEVICE bool has_extra() const { return FK_RARELY(problem.sources[1].top > 0); }

  FK_DEVICE int32_t entry(int tile) const {
    return has_extra() ? problem.entry_of(part, key_of(part, tile))
                       : problem.entry_of<false>(part, key_of(part, tile));
  }
  FK_DEVICE LatentRow row(int tile, int32_t own_entry) const {
    const int32_t key = key_of(part, tile);
    const auto place = has_extra() ? problem.place_of(part, key, own_entry)
                                   : problem.place_of<false>(part, key, own_entry);
    return {place.is_real ? place.row.head : nullptr, place.row.tail};
  }
};

template <class KeyOf>
FK_DEVICE PartKeys<KeyOf> keys_of(const GatherProblem& problem, const GatherPart& part,
                                  KeyOf key_of) {
  return {problem, part, key_of};
}

FK_DEVICE float* own_record(const GatherParams& params, const GatherPart& part, int row) {
  return params.record(fresh_block_id(), slot_of(params, part), row);
}

// A warp holds a row, of which lane i has the channels from 4 * i + 128 * quad.
template <int kQuads>
struct WarpRow {
  SoftmaxState state;
  float sums[kQuads][4] = {};

  static FK_DEVICE int channel(int quad) { return 4 * fresh_lane_id() + 128 * quad; }

  FK_DEVICE void save(float* record, int value_dim) const {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      if (channel(quad) < value_dim)
        *reinterpret_cast<float4*>(record + channel(quad)) = bit_cast<float4>(sums[quad]);
    }
    if (lane_id() == 0) *reinterpret_cast<SoftmaxState*>(record + state_offset(value_dim)) = state;
  }

  // Into its record, or into the result if the part is a whole unit.
  FK_DEVICE void store(const GatherParams& params, const GatherPart& part, int row) const {
    const GatherProblem& problem = params.problem;
    if (uniform(part.parts) > 1) return save(own_record(params, part, row), problem.value_dim());
    const RowTarget target = problem.target(part, row);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      if (channel(quad) < problem.value_dim())
        target.write(problem, state, channel(quad), sums[quad]);
    }
    if (FK_RARELY(problem.has_statistics) && lane_id() == 0)
      problem.write_statistics(part, row, state);
  }

  // Adds another's sums, which are in the order of their channels. Its reference must be no higher.
  FK_DEVICE void add(SoftmaxState other_state, const float* other) {
    const float weight = fast_exp(other_state.reference - state.reference);
    state.sum = fmaf(other_state.sum, weight, state.sum);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float4 x = *reinterpret_cast<const float4*>(other + channel(quad));
      const float values[] = {x.x, x.y, x.z, x.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[quad][i] = fmaf(values[i], weight, sums[quad][i]);
    }
  }
};

}  // namespace fatattn::kernels::gather
