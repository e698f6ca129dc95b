// append_kv for rows of whole, aligned vec8s that fit a warp. A lane keeps one in registers. The
// code is short and straight, since each call fetches it from memory.
#pragma once

#include "common/raw_vec8.cuh"
#include "fatkernels/ptx/math.cuh"
#include "ops/cache/elementwise/params.h"

namespace fatattn::kernels {

using namespace fk::ptx;

// write_block, by four neighbouring lanes.
template <Type kFormat>
FK_DEVICE void write_block_vec8(bool is_wanted, char* block, int part, const Vec8& x) {
  float extreme = x.values[0];
#pragma unroll
  for (int i = 1; i < kVec8; ++i) extreme = more_extreme(extreme, x.values[i]);
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const float other = __shfl_xor_sync(kAllLanes, extreme, bit);
    extreme = part & bit ? more_extreme(other, extreme) : more_extreme(extreme, other);
  }
  const BlockScale<kFormat> scale(extreme, 0, 0);
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kVec8; ++i) words[i / 4] |= scale.level(x.values[i]) << i % 4 * 8;
  store_if(is_wanted && part == 0, block, to_f16(scale.scale));
  char* payload = block + payload_offset(kFormat) + kVec8 * part;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (kFormat == Type::kQ4_0) words[i] |= __shfl_xor_sync(kAllLanes, words[i], 2) << 4;
    const bool has_bytes = is_wanted && (kFormat == Type::kQ8_0 || part < 2);
    store_if(has_bytes, payload + 4 * i, uint16_t(words[i]));
    store_if(has_bytes, payload + 4 * i + 2, uint16_t(words[i] >> 16));
  }
}

// `kFormat` is the caches'; with none, they are fp16 or bf16.
template <Type kFormat, bool kRotates>
class AppendLane {
 public:
  FK_DEVICE explicit AppendLane(const AppendParams& params)
      : params_(params),
        problem_(params.problem),
        which_((blockIdx.y >= params.first_blocks[1]) + (blockIdx.y >= params.first_blocks[2])),
        part_(problem_.parts[which_]),
        head_(((blockIdx.y - params.first_blocks[which_]) * kCacheThreads + threadIdx.x) >>
              params.lane_bits),
        vec8_(threadIdx.x & ((1 << params.lane_bits) - 1)),
        is_real_(head_ < part_.heads && kVec8 * vec8_ < part_.channels()) {}

  FK_DEVICE void run() const {
    const uint32_t token = divergent(blockIdx.x);
    const PendingIndex position(kRotates ? problem_.positions : Indices{}, token);
    const PendingIndex slot(problem_.slots, token);
    const auto raw = RawVec8::aligned_if(is_real_, part_.from.layout.format,
                                         part_.from.at<uint32_t>(0, token, head_), vec8_);
    const HeadValues& scale = part_.scale;
    const uint32_t scale_bits = load_float_bits_if(is_real_ && scale.is_array(), scale.type,
                                                   scale.data, offset_of(head_, scale.head_stride));
    Vec8 x = kRotates ? normed_and_turned(raw, position) : raw.decoded();

    if (kRotates && which_ == 0)
      return write_halves(true, part_.to.at<uint32_t>(0, token, head_), x);
    if (scale.is_array() || scale.uniform != 1) {
      const float given = scale.is_array() ? widened(scale.type, scale_bits) : scale.uniform;
#pragma unroll
      for (float& value : x.values) value /= given == 0 ? kInfinity : given;
    }
    const bool is_kept = uint64_t(slot.value()) < uint64_t(problem_.slot_count);
    const int32_t own = int32_t(slot.value());
    char* row =
        part_.to.at(params_.page_size.quotient(own), params_.page_size.remainder(own), head_);
    if constexpr (kFormat == Type::kNone) {
      write_halves(is_kept, row, x);
    } else if constexpr (is_block(kFormat)) {
      write_block_vec8<kFormat>(is_real_ && is_kept, row + vec8_ / 4 * block_bytes(kFormat),
                                vec8_ % 4, x);
    } else {
      store_if(is_real_ && is_kept, row + kVec8 * vec8_, encode_vec8<kFormat>(x.values));
    }
  }

 private:
  FK_DEVICE void write_halves(bool is_kept, char* row, const Vec8& x) const {
    const auto words = part_.to.layout.format == Type::kBf16 ? encode_vec8<Type::kBf16>(x.values)
                                                             : encode_vec8<Type::kF16>(x.values);
    store_if(is_real_ && is_kept, row + 16 * vec8_, bit_cast<uint4>(words));
  }

  // The norm's factor is applied last, since turning is linear.
  FK_DEVICE Vec8 normed_and_turned(const RawVec8& raw, const PendingIndex& pending) const {
    const Rows& norm = part_.norm;
    const auto weights =
        RawVec8::aligned_if(is_real_ && norm, norm.layout.format, norm.data, vec8_);
    const int64_t position = pending.value();
    const int half = uint64_t(position) < uint64_t(problem_.table_rows) ? part_.pairs / kVec8 : 0;
    const bool turns = vec8_ < 2 * half, is_first = vec8_ < half;
    // Interleaved, two lanes share a vec8 of the table.
    const int column = problem_.interleaves ? vec8_ / 2 : vec8_ - (is_first ? 0 : half);
    const auto angles = [&](const Rows& table) {
      return RawVec8::aligned_if(turns, table.layout.format,
                                 table.at<uint32_t>(0, uint32_t(position), 0), column);
    };
    const RawVec8 raw_cos = angles(problem_.cos), raw_sin = angles(problem_.sin);

    Vec8 x = raw.decoded();
    float factor = 1;
    if (norm) {
      const Vec8 own = weights.decoded();
      float squares = 0;
#pragma unroll
      for (int i = 0; i < kVec8; ++i) {
        squares += x.values[i] * x.values[i];
        x.values[i] *= own.values[i];
      }
      factor = rsqrtf(quick_divide(row_sum(squares), float(part_.channels())) + problem_.epsilon);
    }
    const Vec8 cos = raw_cos.decoded(), sin = raw_sin.decoded();
    Vec8 result = problem_.interleaves ? turned_by_neighbours(x, cos, sin)
                                       : turned_by_halves(x, cos, sin, is_first ? half : -half);
#pragma unroll
    for (int i = 0; i < kVec8; ++i)
      result.values[i] = factor * pick_if(turns, result.values[i], x.values[i]);
    return result;
  }

  FK_DEVICE float row_sum(float value) const {
#pragma unroll
    for (int bit = 0; 1 << bit < kWarpSize; ++bit) {
      const float other = __shfl_xor_sync(kAllLanes, value, 1 << bit);
      value += bit < params_.lane_bits ? other : 0;
    }
    return value;
  }

  FK_DEVICE Vec8 turned_by_neighbours(const Vec8& x, const Vec8& cos, const Vec8& sin) const {
    Vec8 result;
#pragma unroll
    for (int i = 0; i < kVec8; ++i) {
      const auto own = [&](const Vec8& both) {
        return pick_if(vec8_ % 2, both.values[4 + i / 2], both.values[i / 2]);
      };
      result.values[i] = x.values[i] * own(cos) + x.values[i ^ 1] * (i % 2 ? 1 : -1) * own(sin);
    }
    return result;
  }

  static FK_DEVICE Vec8 turned_by_halves(const Vec8& x, const Vec8& cos, const Vec8& sin,
                                         int to_partner) {
    Vec8 result;
#pragma unroll
    for (int i = 0; i < kVec8; ++i) {
      const float partner = __shfl_sync(kAllLanes, x.values[i], lane_id() + to_partner);
      result.values[i] =
          x.values[i] * cos.values[i] + (to_partner > 0 ? -partner : partner) * sin.values[i];
    }
    return result;
  }

  const AppendParams& params_;
  const RotaryProblem& problem_;
  const int which_;
  const RotaryPart& part_;
  const int head_, vec8_;
  const bool is_real_;
};

// The grid is tokens x blocks of heads: q's, then k's, then v's.
template <Type kFormat, bool kRotates>
__global__ void __launch_bounds__(kCacheThreads)
    append_vec8(const FK_GRID_CONSTANT AppendParams params) {
  const AppendLane<kFormat, kRotates> lane(params);
  wait_for_previous_kernel();
  let_next_kernel_start();
  lane.run();
}

}  // namespace fatattn::kernels
