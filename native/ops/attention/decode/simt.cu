// Decode in plain fp32 CUDA, for cards without mma.sync and for fp32 caches.
//
// Scoring: lane l takes key l % 16 and every second vec8 of channels, then half of the rows.
// Weighing: a lane takes one vec8 of channels for every row, and lanes left over share the keys.
#include "ops/attention/decode/decode.cuh"

namespace fatattn::kernels {

template <int kVariant>
class SimtEngine {
 public:
  static constexpr int kDim = kDecodeSimtVariants[kVariant].dim;
  static constexpr int kRows = kDecodeSimtVariants[kVariant].rows;
  static constexpr int kMaxThreads = kDecodeSimtVariants[kVariant].max_threads;
  static constexpr Type kSpecialized = Type::kNone;
  static constexpr int kRowBytes = 4 * kDim;
  static constexpr int kOwnRows = kRows / 2;
  static constexpr int kVec8s = kDim / kVec8;

  struct Scores {
    float row[kOwnRows];
  };

  static FK_DEVICE float stage_query(const DecodeParams& params, int row, int vec8,
                                     const RawVec8& query) {
    store_as(shared_at(params.config.queries_offset + query_offset(row, vec8)),
             bit_cast<Words<sizeof(Vec8)>>(query.decoded()));
    return 1;
  }

  static FK_DEVICE float output_factor(const AttentionProblem&) { return 1; }

  FK_DEVICE SimtEngine(const DecodeParams& params, const DecodeRow* rows)
      : problem_(params.problem),
        queries_(shared_at(params.config.queries_offset)),
        rows_(rows + half() * kOwnRows) {}

  FK_DEVICE Scores dot(const Tile& tile) const {
    float dots[kRows] = {};
    with_format(problem_.k.layout.format, [&](auto tag) {
#pragma unroll 2
      for (int vec8 = half(); vec8 < problem_.dim() / kVec8; vec8 += 2) {
        const Vec8 key = read<decltype(tag)::value>(tile.k, tile.k_row(own_key()), own_key(), vec8);
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          const auto query =
              bit_cast<Vec8>(load_as<Words<sizeof(Vec8)>>(queries_ + query_offset(row, vec8)));
#pragma unroll
          for (int i = 0; i < kVec8; ++i)
            dots[row] = fmaf(query.values[i], key.values[i], dots[row]);
        }
      }
    });
    Scores scores;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float kept = half() ? dots[kOwnRows + i] : dots[i];
      const float given = half() ? dots[i] : dots[kOwnRows + i];
      scores.row[i] =
          rounded_product(kept + __shfl_xor_sync(kAllLanes, given, kTileKeys), rows_[i].scale);
    }
    return scores;
  }

  FK_DEVICE void apply_rules(Scores& scores, TileRef ref) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      scores.row[i] = rows_[i].rules.apply(problem_, scores.row[i], ref.first_key() + own_key(),
                                           ref.needs_mask());
    }
  }

  // Turns scores into weights.
  FK_DEVICE void softmax(Scores& scores) {
    bool is_passed = false;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      is_passed |= scores.row[i] - state_[i].reference > kReferenceSlack;
    }
    if (__any_sync(kAllLanes, is_passed)) raise_references(scores);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      state_[i].sum += scores.row[i] = fast_exp(scores.row[i] - state_[i].reference);
    }
  }

  FK_DEVICE void accumulate(const Scores& own_weights, const Tile& tile) {
    // The keys have been used, so their place carries the weights to the other lanes.
    auto* weights = reinterpret_cast<float*>(shared_at(tile.k));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      weights[own_key() * kRows + half() * kOwnRows + i] = own_weights.row[i];
    }
    __syncwarp();
    with_format(problem_.v.layout.format, [&](auto tag) {
#pragma unroll 2
      for (int key = lane_id() / kVec8s; key < kTileKeys; key += kWarpSize / kVec8s) {
        const Vec8 value =
            read<decltype(tag)::value>(tile.v, tile.v_row(key), key, lane_id() % kVec8s);
        const auto bits = load_as<Words<4 * kRows>>(shared_at(tile.k + 4 * kRows * key));
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          float* sums = output_[row].values;
#pragma unroll
          for (int i = 0; i < kVec8; ++i) {
            sums[i] = fmaf(bit_cast<float>(bits.word[row]), value.values[i], sums[i]);
          }
        }
      }
    });
  }

  FK_DEVICE void publish(float* records, int row_count) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row >= row_count) break;
      float* record = records + row * KeySplit::floats_per_record(kDim);
      const SoftmaxState& state = state_[row % kOwnRows];
      const float sum = lanes_sum<1, kTileKeys>(state.sum);
      if (lane_id() == row / kOwnRows * kTileKeys) {
        *reinterpret_cast<float2*>(record + kDim) = {state.reference, sum};
      }
#pragma unroll
      for (float& value : output_[row].values) value = lanes_sum<kVec8s, kWarpSize>(value);
      if (lane_id() < kVec8s) {
        store_as(reinterpret_cast<char*>(record + lane_id() * kVec8),
                 bit_cast<Words<sizeof(Vec8)>>(output_[row]));
      }
    }
  }

 private:
  static FK_DEVICE int own_key() { return lane_id() % kTileKeys; }
  static FK_DEVICE int half() { return lane_id() / kTileKeys; }
  static FK_DEVICE int query_offset(int row, int vec8) {
    return row * simt_query_pitch(kDim) + vec8 * int(sizeof(Vec8));
  }

  template <Type kFormat>
  static FK_DEVICE Vec8 read(int tile, int row, int key, int vec8) {
    constexpr int kBytes = kVec8 * element_bytes(kFormat);
    const int start = vec8 * kBytes;
    const int offset =
        tile + swizzled(fk::max(kDim / kVec8 * kBytes, 128), key, start / 16) + start % 16;
    if constexpr (is_block(kFormat)) {
      return decode_block_vec8<kFormat>(shared_at(row), vec8);
    } else if constexpr (kFormat == Type::kF32) {
      const Words<16> quads[] = {load_as<Words<16>>(shared_at(offset)),
                                 load_as<Words<16>>(further(offset, 1))};
      return bit_cast<Vec8>(quads);
    } else {
      return decode_vec8<kFormat>(load_as<Words<kBytes>>(shared_at(offset)));
    }
  }

  FK_DEVICE void raise_references(const Scores& scores) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      SoftmaxState& state = state_[i];
      const float top = lanes_max<1, kTileKeys>(scores.row[i]);
      const float reference = top - state.reference > kReferenceSlack ? top : state.reference;
      const float own_shrink = fast_exp(state.reference - reference);
      state = {reference, state.sum * own_shrink};
#pragma unroll
      for (int owner = 0; owner < 2; ++owner) {
        const float shrink = __shfl_sync(kAllLanes, own_shrink, owner * kTileKeys);
#pragma unroll
        for (float& sum : output_[owner * kOwnRows + i].values) sum *= shrink;
      }
    }
  }

  const AttentionProblem& problem_;
  const char* queries_;
  const DecodeRow* rows_;         // from this lane's first
  SoftmaxState state_[kOwnRows];  // each lane sums only its own keys until the end
  Vec8 output_[kRows] = {};
};

FK_GROUP(decode_simt) {
  return numbered_variants<std::extent_v<decltype(kDecodeSimtVariants)>>(
      [](auto index) { return decode<SimtEngine<index>>; });
}

}  // namespace fatattn::kernels
