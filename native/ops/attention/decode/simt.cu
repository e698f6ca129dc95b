// Decode in plain fp32 CUDA, for cards without mma.sync and for fp32 caches.
//
// Scoring: lane l takes key l % 16 and every second octet of channels, then half of the rows.
// Weighing: a lane takes one octet of channels for every row, and lanes left over share the keys.
#include "ops/attention/decode/decode.cuh"

namespace fatattn::kernels {

template <int kVariant>
class SimtEngine {
 public:
  static constexpr int kDim = kDecodeSimtVariants[kVariant].dim;
  static constexpr int kRows = kDecodeSimtVariants[kVariant].rows;
  static constexpr int kMaxThreads = kDecodeSimtVariants[kVariant].max_threads;
  static constexpr Type kLean = Type::kNone;
  static constexpr int kRowBytes = 4 * kDim;
  static constexpr int kOwnRows = kRows / 2;
  static constexpr int kOctets = kDim / kOctet;

  struct Scores {
    float row[kOwnRows];
  };

  static FATATTN_DEVICE float stage_query(const DecodeParams& params, int row, int octet,
                                          const RawQuery& query) {
    store_as(shared_at(params.shape.queries_offset + query_offset(row, octet)),
             bit_cast<Words<sizeof(Octet)>>(query.decoded()));
    return 1;
  }

  static FATATTN_DEVICE float output_factor(const AttentionProblem&) { return 1; }

  FATATTN_DEVICE SimtEngine(const DecodeParams& params, const DecodeRow* rows)
      : problem_(params.problem),
        queries_(shared_at(params.shape.queries_offset)),
        rows_(rows + half() * kOwnRows) {}

  FATATTN_DEVICE Scores dot(const Tile& tile) const {
    float dots[kRows] = {};
    with_format(problem_.k.layout.format, [&](auto tag) {
#pragma unroll 2
      for (int octet = half(); octet < problem_.dim() / kOctet; octet += 2) {
        const Octet key =
            read<decltype(tag)::value>(tile.k, tile.k_row(own_key()), own_key(), octet);
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          const auto query =
              bit_cast<Octet>(load_as<Words<sizeof(Octet)>>(queries_ + query_offset(row, octet)));
#pragma unroll
          for (int i = 0; i < kOctet; ++i)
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

  FATATTN_DEVICE void apply_rules(Scores& scores, Ticket ticket) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      scores.row[i] = rows_[i].rules.apply(problem_, scores.row[i], ticket.first_key() + own_key(),
                                           ticket.needs_mask());
    }
  }

  // Turns scores into weights.
  FATATTN_DEVICE void softmax(Scores& scores) {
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

  FATATTN_DEVICE void accumulate(const Scores& own_weights, const Tile& tile) {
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
      for (int key = lane_id() / kOctets; key < kTileKeys; key += kWarpSize / kOctets) {
        const Octet value =
            read<decltype(tag)::value>(tile.v, tile.v_row(key), key, lane_id() % kOctets);
        const auto bits = load_as<Words<4 * kRows>>(shared_at(tile.k + 4 * kRows * key));
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          float* sums = output_[row].values;
#pragma unroll
          for (int i = 0; i < kOctet; ++i) {
            sums[i] = fmaf(bit_cast<float>(bits.word[row]), value.values[i], sums[i]);
          }
        }
      }
    });
  }

  FATATTN_DEVICE void publish(float* records, int row_count) {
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
      for (float& value : output_[row].values) value = lanes_sum<kOctets, kWarpSize>(value);
      if (lane_id() < kOctets) {
        store_as(reinterpret_cast<char*>(record + lane_id() * kOctet),
                 bit_cast<Words<sizeof(Octet)>>(output_[row]));
      }
    }
  }

 private:
  static FATATTN_DEVICE int own_key() { return lane_id() % kTileKeys; }
  static FATATTN_DEVICE int half() { return lane_id() / kTileKeys; }
  static FATATTN_DEVICE int query_offset(int row, int octet) {
    return row * simt_query_pitch(kDim) + octet * int(sizeof(Octet));
  }

  template <Type kFormat>
  static FATATTN_DEVICE Octet read(int tile, int row, int key, int octet) {
    constexpr int kBytes = kOctet * element_bytes(kFormat);
    const int start = octet * kBytes;
    const int offset =
        tile + swizzled(larger(kDim / kOctet * kBytes, 128), key, start / 16) + start % 16;
    if constexpr (is_block(kFormat)) {
      return decode_block_octet<kFormat>(shared_at(row), octet);
    } else if constexpr (kFormat == Type::kF32) {
      const Words<16> quads[] = {load_as<Words<16>>(shared_at(offset)),
                                 load_as<Words<16>>(further(offset, 1))};
      return bit_cast<Octet>(quads);
    } else {
      return decode_octet<kFormat>(load_as<Words<kBytes>>(shared_at(offset)));
    }
  }

  FATATTN_DEVICE void raise_references(const Scores& scores) {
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
  Octet output_[kRows] = {};
};

const void* decode_simt_kernel(int variant) {
  return decode_kernel<SimtEngine>(
      variant, std::make_integer_sequence<int, std::size(kDecodeSimtVariants)>());
}

}  // namespace fatattn::kernels
