// The three steps of a tile, which a team's eight warps share out in three ways.
//
// e4m3 becomes fp16 in registers, exactly. Its scales go to the scores in fp32, so any scale
// serves. For the values, a key's weight takes its greatest scale, and each group of channels its
// ratio to that. The last 64 channels of fp8_ds_v4 are 16-bit, and have weights of their own.
#pragma once

#include "ops/attention/common/softmax.cuh"
#include "ops/gather/attend/mma_tiles.cuh"
#include "ops/gather/attend/queries.cuh"

namespace fatattn::kernels::gather {

constexpr int kQuarters = 4, kMostWeightSets = 2;

struct TeamMemory {
  // The spare columns keep rows in different banks.
  alignas(16) float dots[kQuarters][kGatherMmaRows][kGatherMmaKeys + 8];
  Pair weights[kMostWeightSets][kGatherMmaRows][kGatherMmaKeys / 2 + 4];
  float shrinks[kMostWeightSets][kGatherMmaRows];  // of earlier sums
  float units[kMostWeightSets][kGatherMmaRows];    // of the sums, at the end
  SoftmaxState states[kGatherMmaRows];
  float greatest_scales[kGatherMmaKeys];
  uint16_t ratios[kGatherTeamWarps][kGatherMmaKeys];
};
static_assert(sizeof(TeamMemory) <= kGatherExchangeBytes);

// On their way into every team's registers.
struct StagedQueries {
  alignas(16) char rows[kGatherMmaRows][32 * kMostSteps + 16];
  float unshifts[kGatherMmaRows];

  FK_DEVICE Matrices operand(int step) const {
    return load_matrices(rows[lane_id() % 16] + 32 * step + lane_id() / 16 * 16);
  }

  // The whole block calls this, and then syncs. Its last warps do it, whose team has the fewest
  // keys.
  template <class Row>
  FK_DEVICE void fill(const GatherProblem& problem, const GatherPart& part) {
    const int row = threadIdx.x / Row::kLanes - blockDim.x / Row::kLanes + kGatherMmaRows;
    if (uniform(row) < 0) return;
    const Row query(problem, part, row);
    const int shift = query.shift();
    if (threadIdx.x % Row::kLanes == 0) unshifts[row] = power_of_two(-shift);
    query.template convert<false>(power_of_two(shift), [&](int step, const Words<32>& words) {
      store_as(rows[row] + 32 * step, words);
    });
  }
};

// A packed format's 16-bit channels are bf16.
template <Type kFormat, bool kIsBf16>
FK_DEVICE Matrices as_query_type(Matrices m) {
  if constexpr (kIsBf16 || !is_packed(kFormat)) return m;
  return bit_cast<Matrices>(repacked<false>(bit_cast<Words<16>>(m)));
}

// A warp takes half of the keys, and a quarter of the channels.
template <Type kFormat, bool kIsBf16>
class TileScorer {
 public:
  using Tile = RawTile<kFormat>;

  FK_DEVICE TileScorer(const GatherProblem& problem, const StagedQueries& staged, uint32_t warp)
      : quarter_(warp % kQuarters),
        first_key_(warp / kQuarters * 16),
        has_rope_(kFormat == Type::kDsMla ||
                  (kFormat != Type::kDsV4 && problem.pool().channels > kLatentDim)) {
#pragma unroll
    for (int step = 0; step <= kRopeStep; ++step)
      queries_[step] =
          staged.operand(step < kRopeStep ? 8 * quarter_ + step : kLatentDim / 16 + quarter_);
#pragma unroll
    for (int row = 0; row < 2; ++row) unshift_[row] = staged.unshifts[fragment_row() + 8 * row];
  }

  FK_DEVICE void score(Tile tile, TeamMemory& memory) const {
    Dots dots[2] = {}, wide = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* first =
          tile.matrix_row(first_key_, (128 * quarter_ + 64 * half) * (kIsFp8 ? 1 : 2));
      if (kIsFp8 &&
          (half == 0 || is_e4m3_step(kFormat, 8 * quarter_ + 4) || kFormat != Type::kDsV4)) {
#pragma unroll
        for (int step = 0; step < 4; step += 2) {
          const Matrices keys = load_matrices(first + 16 * step);
          dot_narrow(dots[half], queries_[4 * half + step], keys.pair[0], keys.pair[1]);
          dot_narrow(dots[half], queries_[4 * half + step + 1], keys.pair[2], keys.pair[3]);
        }
      } else {
#pragma unroll
        for (int step = 0; step < 4; ++step)
          dot_wide(kIsFp8 ? wide : dots[half], queries_[4 * half + step],
                   load_matrices(first + 32 * step));
      }
    }
    if (has_rope_ && kFormat == Type::kE4m3) {
      const Matrices keys = load_matrices(
          tile.matrix_row(first_key_, tail_offset(kFormat) + quarter_ / 2 * 32, quarter_ % 2));
      dot_narrow(dots[0], queries_[kRopeStep], keys.pair[0], keys.pair[1]);
    } else if (has_rope_) {
      dot_wide(kIsFp8 ? wide : dots[0], queries_[kRopeStep],
               load_matrices(tile.matrix_row(first_key_, tail_offset(kFormat) + 32 * quarter_)));
    }
    float scales[4][2];
#pragma unroll
    for (int column = 0; column < 4; ++column) read_scales(tile, column, scales[column]);
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const int row = i / 2 % 2;
      const auto total = [&](int j) {
        const float low = dots[0][i / 4].value[j % 4], high = dots[1][i / 4].value[j % 4];
        const float* own = scales[i / 4 * 2 + j % 2];
        if (!kIsFp8) return low + high;
        if (!is_packed(kFormat)) return (low + high) * unshift_[row];
        const float narrow =
            kFormat == Type::kDsV4 ? fmaf(low, own[0], high * own[1]) : (low + high) * own[0];
        return fmaf(narrow, unshift_[row], wide[i / 4].value[j % 4]);
      };
      float* pair = &memory.dots[quarter_][fragment_row() + 8 * row]
                                [first_key_ + i / 4 * 8 + 2 * fragment_column()];
      *reinterpret_cast<float2*>(pair) = {total(i), total(i + 1)};
    }
  }

 private:
  using Dots = Accumulator[2];
  static constexpr bool kIsFp8 = kFormat != Type::kBf16;
  static constexpr int kRopeStep = 8;

  static FK_DEVICE void dot_narrow(Dots& dots, const Matrices& query, uint32_t first_keys,
                                   uint32_t last_keys) {
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      const uint32_t word = tile ? last_keys : first_keys;
      mma<false>(dots[tile], query, unpack_fp8<Type::kE4m3, 0, 1>(word),
                 unpack_fp8<Type::kE4m3, 2, 3>(word));
    }
  }

  static FK_DEVICE void dot_wide(Dots& dots, const Matrices& query, const Matrices& stored) {
    const Matrices keys = as_query_type<kFormat, kIsBf16>(stored);
    mma<kIsBf16>(dots[0], query, keys.pair[0], keys.pair[2]);
    mma<kIsBf16>(dots[1], query, keys.pair[1], keys.pair[3]);
  }

  // Of both halves of the quarter, for a lane's columns: 2t, 2t + 1, and both plus 8.
  FK_DEVICE void read_scales(Tile tile, int column, float (&scales)[2]) const {
    const char* row = tile.at(first_key_ + 2 * fragment_column(), Tile::kScales) +
                      (column % 2 + column / 2 * 8) * Tile::kPitch;
    if constexpr (kFormat == Type::kDsMla) {
      scales[0] = load_as<float>(row + 4 * quarter_);
    } else if constexpr (kFormat == Type::kDsV4) {
      const uint32_t two = load_as<uint16_t>(row + 2 * quarter_);
      scales[0] = __uint_as_float((two & 0xff) << 23);
      scales[1] = quarter_ < kQuarters - 1 ? __uint_as_float(two >> 8 << 23) : 0;
    }
  }

  const int quarter_, first_key_;
  const bool has_rope_;
  Matrices queries_[kRopeStep + 1];
  float unshift_[2];
};

// Half of a warp takes a row, with two keys to a lane.
template <Type kFormat, bool kIsBf16>
class TileWeigher {
 public:
  FK_DEVICE TileWeigher(const GatherProblem& problem, const GatherPart& part)
      : scale_(problem.scale * problem.k_scale.at(0)),
        end_(problem.end_for(part, row()) - 2 * pair()) {}

  FK_DEVICE void weigh(RawTile<kFormat> tile, int first_key, TeamMemory& memory) {
    float2 x = dots(memory, 0);
#pragma unroll
    for (int quarter = 1; quarter < kQuarters; ++quarter)
      x = {x.x + dots(memory, quarter).x, x.y + dots(memory, quarter).y};
    const float2 biases = load_as<float2>(tile.data + kBiases<kFormat> + 8 * pair());
    x = {first_key < end_ ? fmaf(x.x, scale_, biases.x) : -kInfinity,
         first_key + 1 < end_ ? fmaf(x.y, scale_, biases.y) : -kInfinity};
    const float2 scales = is_packed(kFormat)
                              ? reinterpret_cast<const float2*>(memory.greatest_scales)[pair()]
                              : float2{1, 1};
    raise_reference(fmaxf(x.x, x.y));
    x = {fast_exp(x.x - state_.reference), fast_exp(x.y - state_.reference)};
    state_.sum += x.x + x.y;
    store<kFormat == Type::kBf16 && kIsBf16>(0, {x.x * scales.x, x.y * scales.y}, memory);
    if constexpr (kSets == 2) store<kIsBf16>(1, x, memory);
  }

  FK_DEVICE void finish(TeamMemory& memory) const {
    const SoftmaxState state{state_.reference, lanes_sum<1, 16>(state_.sum)};
    if (pair() != 0) return;
    memory.states[row()] = state;
#pragma unroll
    for (int set = 0; set < kSets; ++set) memory.units[set][row()] = unit_[set];
  }

 private:
  static constexpr int kSets = kFormat == Type::kDsV4 ? 2 : 1;

  static FK_DEVICE int row() { return threadIdx.x % kGatherTeamThreads / 16; }
  static FK_DEVICE int pair() { return threadIdx.x % 16; }
  static FK_DEVICE float2 dots(const TeamMemory& memory, int quarter) {
    return reinterpret_cast<const float2*>(memory.dots[quarter][row()])[pair()];
  }

  // The sums stay as they are: their unit shrinks instead.
  FK_DEVICE void raise_reference(float own_top) {
    if (!__any_sync(kAllLanes, own_top > state_.reference)) return;
    const float top = fmaxf(state_.reference, lanes_max<1, 16>(own_top));
    const float shrink = fast_exp(state_.reference - top);
    state_ = {top, state_.sum * shrink};
#pragma unroll
    for (int set = 0; set < kSets; ++set) per_unit_[set] = fast_reciprocal(unit_[set] *= shrink);
  }

  // In a unit that keeps the greatest weight so far near the top of fp16's range.
  template <bool kAsBf16>
  FK_DEVICE void store(int set, float2 weights, TeamMemory& memory) {
    const float top = fmaxf(weights.x, weights.y);
    float shrink = 1;
    if (FK_RARELY(!__all_sync(kAllLanes, top * per_unit_[set] <= 0x1p15f))) {
      const float before = unit_[set];
      unit_[set] = fmaxf(fmaxf(before, 0x1p-120f), lanes_max<1, 16>(top) * 0x1p-12f);
      per_unit_[set] = fast_reciprocal(unit_[set]);
      shrink = before * per_unit_[set];
    }
    memory.weights[set][row()][pair()] =
        pack<kAsBf16>(weights.x * per_unit_[set], weights.y * per_unit_[set]);
    if (pair() == 0) memory.shrinks[set][row()] = shrink;
  }

  const float scale_;
  const int end_;
  SoftmaxState state_;
  float unit_[kMostWeightSets] = {}, per_unit_[kMostWeightSets] = {kInfinity, kInfinity};
};

// A warp takes 64 channels of the values.
template <Type kFormat, bool kIsBf16>
class TileAdder {
 public:
  using Tile = RawTile<kFormat>;

  FK_DEVICE explicit TileAdder(uint32_t warp) : warp_(warp) {}

  // Before the tile is weighed, with a lane for each key.
  FK_DEVICE void compare_scales(Tile tile, TeamMemory& memory) const {
    if constexpr (is_packed(kFormat)) {
      const KeyScales<kFormat> scales(tile.at(lane_id(), Tile::kScales));
      const float own = scales.read(tile, lane_id(), 64 * warp_ / packed_format(kFormat).group);
      const float greatest = fmaxf(scales.greatest(), 0x1p-120f);
      memory.ratios[warp_][lane_id()] = to_f16(own * fast_reciprocal(greatest));
      if (warp_ == 0) memory.greatest_scales[lane_id()] = greatest;
    }
  }

  FK_DEVICE void add(Tile tile, const TeamMemory& memory) {
    const float* shrinks = memory.shrinks[set()] + fragment_row();
    if (FK_RARELY(__any_sync(kAllLanes, shrinks[0] != 1 || shrinks[8] != 1))) {
      scale_row(sums_, 0, shrinks[0]);
      scale_row(sums_, 1, shrinks[8]);
    }
    const auto weights = [&](int step) {
      return load_matrices(reinterpret_cast<const char*>(
          &memory.weights[set()][lane_id() % 16][8 * step + lane_id() / 16 * 4]));
    };
    const auto values = [&](int step) {
      return tile.matrix_row(16 * step, 64 * warp_ * (kFormat == Type::kBf16 ? 2 : 1));
    };
    if (is_narrow()) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        add_narrow(scaled(weights(step), step, memory), values(step));
    } else {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) add_wide(weights(step), values(step));
    }
  }

  // Its channels of row g + 8 * row, into that row's 512 floats.
  FK_DEVICE void write(int row, float factor, const TeamMemory& memory, float* sums) const {
    const float unit = memory.units[set()][fresh_lane_id() / 4 + 8 * row] * factor;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float *a = sums_[2 * pair].value + 2 * row, *b = sums_[2 * pair + 1].value + 2 * row;
      float* first = sums + 64 * warp_ + 16 * pair;
      if (is_narrow()) {
        reinterpret_cast<float4*>(first)[fragment_column()] = {a[0] * unit, b[0] * unit,
                                                               a[1] * unit, b[1] * unit};
      } else {
        reinterpret_cast<float2*>(first)[fragment_column()] = {a[0] * unit, a[1] * unit};
        reinterpret_cast<float2*>(first + 8)[fragment_column()] = {b[0] * unit, b[1] * unit};
      }
    }
  }

 private:
  static constexpr int kSteps = kGatherMmaKeys / 16;

  FK_DEVICE bool is_narrow() const {
    return kFormat == Type::kDsV4 ? is_e4m3_step(kFormat, 4 * warp_) : kFormat != Type::kBf16;
  }
  FK_DEVICE int set() const { return kFormat == Type::kDsV4 && !is_narrow(); }

  FK_DEVICE Matrices scaled(Matrices weights, int step, const TeamMemory& memory) const {
    const auto* ratios =
        reinterpret_cast<const Pair*>(memory.ratios[warp_]) + 8 * step + fragment_column();
#pragma unroll
    for (int i = 0; i < 4 && is_packed(kFormat); ++i)
      weights.pair[i] = f16_mul(weights.pair[i], ratios[i / 2 * 4]);
    return weights;
  }

  // Even channels go to one accumulator, and odd ones to the next.
  FK_DEVICE void add_narrow(const Matrices& weights, const char* first) {
#pragma unroll
    for (int step = 0; step < 4; step += 2) {
      const Matrices values = load_matrices_transposed(first + 16 * step);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const ChannelPairs low(values.pair[i]), high(values.pair[i + 1]);
        mma<false>(sums_[2 * step + i], weights, low.even, high.even);
        mma<false>(sums_[2 * step + i + 1], weights, low.odd, high.odd);
      }
    }
  }

  FK_DEVICE void add_wide(const Matrices& weights, const char* first) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      mma_wide<kIsBf16>(
          sums_ + 2 * step, weights,
          as_query_type<kFormat, kIsBf16>(load_matrices_transposed(first + 32 * step)));
    }
  }

  const int warp_;
  Accumulator sums_[8] = {};
};

}  // namespace fatattn::kernels::gather
