// Joins the partial results of requests whose keys were split. The order is fixed, so the bits are.
#include "core/kernel_shapes.h"
#include "kernels/common/partial.cuh"
#include "kernels/common/schedule.cuh"

namespace fatattn::kernels {

using CombineParams = AttentionParams<CombineShape>;

// False if `owner` has no cut request to join.
FATATTN_DEVICE bool find_cut_request(const CombineParams& params, int owner, SplitRequest& request,
                                     Slots& slots) {
  const auto& [problem, split, shape] = params;
  Place place{owner, 0, 0};
  if (split.by_shares) {
    const bool by_position = shape.owner_is_boundary;
    place = locate<PlainLoad>(problem, split, [=](int32_t end, int32_t position, int32_t size) {
      return by_position ? position <= (owner + 1) * size : end <= owner;
    });
    if (place.request == problem.batch) return false;
  }
  request = problem.request(place.request);
  if (!split.serves(request)) return false;
  const Tiles tiles(problem, request);
  slots = split.by_shares ? split.share_slots(split.span(place.begin, tiles), place.share_size)
                          : split.piece_slots(request, tiles);
  // A request that crosses several boundaries belongs to the first.
  return slots.count > 1 && !(shape.owner_is_boundary && slots.first != 2 * owner);
}

__global__ void __launch_bounds__(kCombineThreads)
    combine_simt(const FATATTN_GRID_CONSTANT CombineParams params) {
  const AttentionProblem& problem = params.problem;
  const KeySplit& split = params.split;
  const CombineShape& shape = params.shape;
  let_next_kernel_start();

  // The attention kernel lets this one start only after its own wait, so the inputs are final.
  const int task = shape.blocks_per_owner.remainder(blockIdx.x) * (kCombineThreads / kWarpSize) +
                   warp_id();
  const int row = shape.chunks.quotient(task);
  const int query = shape.heads.quotient(row), head = shape.heads.remainder(row);
  SplitRequest request;
  Slots slots;
  if (!find_cut_request(params, shape.blocks_per_owner.quotient(blockIdx.x), request, slots) ||
      query >= request.queries) {
    // Someone must wait, or the next kernel could take our end for the attention kernel's.
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }
  const int quad_bits = __ffs(shape.quad_lanes) - 1;
  const int channel =
      4 * (shape.chunks.remainder(task) * shape.quad_lanes + (lane_id() & (shape.quad_lanes - 1)));
  const bool has_channels = channel < problem.value_dim();
  const float* records = split.record(problem, 0, query, head);
  RowWriter writer(problem, request, query, head);
  wait_for_previous_kernel();

  Partial total = Partial::join<9>(lane_id() >> quad_bits, kWarpSize >> quad_bits,
                                   has_channels ? slots.count : 0, channel, split.state_offset(),
                                   [&](int part) { return records + offset_of(slots[part], split.slot_floats); });
  float top = total.state.reference;
  for (int bit = shape.quad_lanes; bit < kWarpSize; bit *= 2) {
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, bit));
  }
  total.raise(top);
  for (int bit = shape.quad_lanes; bit < kWarpSize; bit *= 2) {
    const auto add_other = [bit](float& x) { x += __shfl_xor_sync(kAllLanes, x, bit); };
    add_other(total.state.sum);
    add_other(total.sums.x);
    add_other(total.sums.y);
    add_other(total.sums.z);
    add_other(total.sums.w);
  }
  if (has_channels && lane_id() < shape.quad_lanes) total.write_result(problem, writer, channel);
}

const void* combine_simt_kernel(int) { return reinterpret_cast<const void*>(combine_simt); }

}  // namespace fatattn::kernels
