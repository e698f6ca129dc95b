// Gathering from an fp8 cache on Hopper, for 64 rows of bf16. Every product is transposed, so that
// the keys are its operand in registers, where e4m3 becomes fp16 in one instruction. The queries
// and the weights are in shared memory. One warpgroup scores, two add up half of the channels each,
// and one copies.
#include "fatkernels/ptx/variants.h"
#include "ops/gather/attend/fp8_scorer.cuh"

namespace fatattn::kernels {

using namespace gather;

// A block is 64 channels, of which a warp has 16.
template <Type kFormat>
class Fp8Adder {
 public:
  FK_DEVICE explicit Fp8Adder(const GatherProblem& problem) : problem_(problem) {}

  FK_DEVICE void attend(const GatherPart& part) {
    Sums sums[kBlocks] = {};
    int last_stage = 0;
#pragma unroll 1
    for (int index = 0, tiles = tiles_of(part, kKeys); index < tiles; ++index, ++tile_) {
      header().weighed[place_.stage].wait(place_.phase);
      const TileNotes& notes = header().notes[place_.stage];
      if (FK_RARELY(uniform(notes.has_shrunk && index > 0))) shrink(sums, notes);
      if (kFormat == Type::kDsV4 && half_ == 1) {
        add<kFormat == Type::kDsV4>(sums, notes);
      } else {
        add<false>(sums, notes);
      }
      header().empty[place_.stage].arrive();
      last_stage = place_.stage;
      place_.advance(kStages);
    }
    write(sums, header().notes[last_stage].aims, uniform(part.parts > 1));
  }

 private:
  using Memory = Fp8Memory<kFormat>;
  using Sums = Accumulator[kRows / 8];
  static constexpr int kBlocks = kLatentDim / 2 / 64;

  static FK_DEVICE void shrink(Sums (&sums)[kBlocks], const TileNotes& notes) {
#pragma unroll
    for (int pair = 0; pair < kRows / 16; ++pair) {
      const auto factors = notes.shrinks.of_pair(pair);
#pragma unroll
      for (int i = 0; i < 8 * kBlocks; ++i)
        sums[i / 8][2 * pair + i / 4 % 2].value[i % 4] *= factors[i % 8];
    }
  }

  // Two steps at a time, while the two before them run.
  template <bool kEndsWide>
  FK_DEVICE void add(Sums (&sums)[kBlocks], const TileNotes& notes) const {
    const Fp8Tile<kFormat> tile = Memory::tile(place_);
    const char* const own = tile.at(lane_id(), 16 * warp_) + 64 * kBlocks * half_;
    const auto load = [&](int turn) {
      return load_matrices_transposed(own + turn % 2 * 32 * tile.kPitch + turn / 2 * 64);
    };
    Matrices next = is_packed(kFormat) ? load(0) : Matrices{};
#pragma unroll
    for (int turn = 0; turn < 2 * kBlocks; ++turn) {
      const int block = turn / 2, first_key = turn % 2 * 32;
      const bool is_wide = kEndsWide && block == kBlocks - 1;
      Matrices values[2];
      if (is_wide) {
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          const Matrices raw =
              load_matrices_transposed(tile.matrix_row(first_key + 16 * step, 448 + 32 * warp_));
          values[step] = {{raw.pair[0], raw.pair[2], raw.pair[1], raw.pair[3]}};
        }
      } else {
        // ptxas finds no registers to load ahead in plain e4m3.
        const Matrices raw = is_packed(kFormat) ? next : load(turn);
        if (is_packed(kFormat) && turn + 1 < 2 * (kBlocks - kEndsWide)) next = load(turn + 1);
        const int group =
            kFormat == Type::kDsV4 ? kBlocks * half_ + block : kBlocks / 2 * half_ + block / 2;
        const Matrices ratios =
            *reinterpret_cast<const Matrices*>(notes.ratios[group][turn % 2][fragment_column()]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const ChannelPairs pairs(raw.pair[i]);
          Pair* two = values[i / 2].pair + i % 2 * 2;
          two[0] = is_packed(kFormat) ? f16_mul(pairs.even, ratios.pair[i]) : pairs.even;
          two[1] = is_packed(kFormat) ? f16_mul(pairs.odd, ratios.pair[i]) : pairs.odd;
        }
      }
      begin_products();
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const Descriptor weights =
            Descriptor::over_rows(Memory::weights(tile_, is_wide), first_key / 16 + step);
        if (is_wide) wgmma<true, true, true>(sums[block], values[step], weights);
        if (!is_wide) wgmma<false, true, true>(sums[block], values[step], weights);
      }
      commit_products();
      wait_for_products<1>();
    }
    wait_for_products<0>(reinterpret_cast<Accumulator(&)[kBlocks * kRows / 8]>(sums));
  }

  // In a block of e4m3, a lane has channels 2g and 2g + 1. In one of bf16 it has g and g + 8, and
  // so trades with its neighbour. Gives the first of the two that it then has.
  static FK_DEVICE int trade_channels(Sums& sums) {
    const int g = fresh_lane_id() / 4;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      float &low = sums[i / 2].value[i % 2], &high = sums[i / 2].value[i % 2 + 2];
      const float taken = __shfl_xor_sync(kAllLanes, g % 2 ? low : high, 4);
      low = g % 2 ? taken : low;
      high = g % 2 ? high : taken;
    }
    return g % 2 ? g + 7 : g;
  }

  FK_DEVICE void write(Sums (&sums)[kBlocks], const Aim* aims, bool is_record) const {
    const int own = fresh_lane_id() / 4 * 2,
              first_channel = 64 * kBlocks * half_ + 16 * warp_ + own;
    const int last_shift =
        kFormat == Type::kDsV4 && half_ == 1 ? trade_channels(sums[kBlocks - 1]) - own : 0;
    aims += fresh_lane_id() % 4 * 2;
    const auto for_each_pair = [&](int64_t stride, auto store) {
#pragma unroll
      for (int column = 0; column < kRows / 4; ++column) {
        spare_registers();
        const Aim aim = aims[column / 2 * 8 + column % 2];
        char* first = aim.first + first_channel * stride;
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          const float* pair = sums[block][column / 2].value + column % 2;
          store(aim.first != nullptr,
                first + (64 * block + (block == kBlocks - 1 ? last_shift : 0)) * stride,
                float2{pair[0] * aim.factor, pair[2] * aim.factor});
        }
      }
    };
    const RowLayout& layout = problem_.out.layout;
    if (is_record) {
      for_each_pair(4, [](bool is_real, char* place, float2 x) {
        store_if(is_real, place, bit_cast<Words<8>>(x));
      });
    } else if (FK_RARELY(layout.alignment < 4)) {
      for_each_pair(layout.channel_stride, [&](bool is_real, char* place, float2 x) {
        store_if(is_real, place, to_bf16(x.x));
        store_if(is_real, place + layout.channel_stride, to_bf16(x.y));
      });
    } else {
      for_each_pair(2, [](bool is_real, char* place, float2 x) {
        store_if(is_real, place, Words<4>{{pack_bf16(x.x, x.y)}});
      });
    }
  }

  const GatherProblem& problem_;
  const uint32_t half_ = warp_id() / kWarpgroupWarps - 1,
                 warp_ = uint32_t(warp_id()) % kWarpgroupWarps;
  PipelineState place_;
  uint32_t tile_ = 0;
};

template <bool kMayFill, class Role>
FK_DEVICE void attend_all(const GatherParams& params, Role role) {
  PartQueue& queue = header().queue;
  queue.for_each_in_role<kMayFill>(params, header().all_came,
                                   [&](int index) { role.attend(queue.parts[index]); });
}

template <Type kFormat, bool kHasRope>
__global__ void __launch_bounds__(kGatherFp8Threads, 1)
    mla_gather_fp8(const __grid_constant__ GatherParams params) {
  if (threadIdx.x == kWarpSize) {
    for (Barrier& full : header().full) full.init(kKeys);
    for (Barrier& weighed : header().weighed) weighed.init(kWarpgroupThreads);
    for (Barrier& empty : header().empty) empty.init(2 * kWarpgroupThreads);
    header().all_came.init(kGatherFp8Threads);
  }
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int role = warp_id() / kWarpgroupWarps;
  if (role == 0) {
    attend_all<true>(params, Fp8Scorer<kFormat, kHasRope>(params));
  } else if (role < 3) {
    raise_registers_to<176>();
    attend_all<false>(params, Fp8Adder<kFormat>(params.problem));
  } else {
    lower_registers_to<32>();
    attend_all<false>(params, Fp8Producer<kFormat, kHasRope>(params));
  }
}

FK_GROUP(mla_gather_fp8_wgmma) {
  return numbered_variants<std::size(kGatherFp8Variants)>([](auto index) {
    return mla_gather_fp8<kGatherFp8Variants[index].format, kGatherFp8Variants[index].has_rope>;
  });
}

}  // namespace fatattn::kernels
