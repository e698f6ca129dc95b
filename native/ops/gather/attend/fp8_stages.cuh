// What the warpgroups of the fp8 kernel share, and the one that fills the stages.
#pragma once

#include "common/lookahead.cuh"
#include "fatkernels/ptx/tma.cuh"
#include "fatkernels/ptx/wgmma.cuh"
#include "ops/gather/attend/queries.cuh"
#include "ops/gather/attend/raw_tile.cuh"

namespace fatattn::kernels::gather {

constexpr int kKeys = kGatherFp8Keys, kRows = kGatherWgmmaRows, kStages = kGatherFp8Stages;
constexpr int kWarpKeys = kKeys / kWarpgroupWarps;

// Rows are the columns of every product here. This is a value for each, ordered so that a lane
// reads four of its own at a time: those of two accumulators.
template <class T>
struct ByColumn {
  alignas(16) T values[kRows];

  FK_DEVICE T& operator[](uint32_t row) {
    return values[row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2];
  }

  struct alignas(16) Four {
    T values[4];

    // For element i of the two.
    FK_DEVICE T operator[](int i) const { return values[i / 4 * 2 + i % 2]; }
  };
  FK_DEVICE Four of_pair(int pair) const {
    return reinterpret_cast<const Four*>(values)[4 * pair + fragment_column()];
  }
};

// Where a row's result or record goes.
struct alignas(16) Aim {
  char* first;  // null past the last row
  float factor;
};

// A key of a packed format has a power of two for its own scale, and each group's is a ratio to
// that.
struct alignas(16) KeyNote {
  Pair halves[4];  // the ratios in fp16, and last the key's scale in bf16

  FK_DEVICE Pair ratio(int group) const { return doubled(halves[group / 2], group % 2); }
  FK_DEVICE float scale() const { return __uint_as_float(halves[3] & 0xffff0000); }
  FK_DEVICE Pair bf16_inverse() const { return doubled(0x7f00ffff - halves[3], 1); }
};

// What the producer and the scorer tell of a tile.
struct TileNotes {
  KeyNote keys[kKeys];
  Aim aims[kRows];  // after a part's last
  ByColumn<float> shrinks;
  // For the adders: by 32 keys, and by the lane that takes them.
  alignas(16) uint16_t ratios[7][kKeys / 32][4][8];
  uint32_t real[kWarpgroupWarps];  // bit 2i is for a warp's key i
  bool has_shrunk;
};

struct Fp8Header {
  PartQueue queue;
  Barrier full[kStages], weighed[kStages], empty[kStages], all_came;
  TileNotes notes[kStages];
  ByColumn<float> slopes, references, tops[kWarpgroupWarps];
  ByColumn<int32_t> ends;
};
static_assert(sizeof(Fp8Header) <= kGatherFp8HeaderBytes);

FK_DEVICE Fp8Header& header() { return *reinterpret_cast<Fp8Header*>(shared_at(0)); }

// Keys as they are stored, but for scales that lie apart.
template <Type kFormat>
struct Fp8Tile {
  static constexpr int kPitch = fp8_pitch(kFormat);

  char* data;

  FK_DEVICE char* at(int key, int byte) const { return data + key * kPitch + byte; }
  // Of eight keys and the next eight at 16 bytes, and then of both at the next 16.
  FK_DEVICE const char* matrix_row(int first_key, int byte) const {
    return at(lane_id() % 16, lane_id() / 16 * 16) + first_key * kPitch + byte;
  }
};

template <Type kFormat>
struct Fp8Memory {
  static constexpr int kWeights = kGatherFp8HeaderBytes + fp8_query_bytes(kFormat);
  static constexpr int kTiles = kWeights + fp8_weight_bytes(kFormat);

  static FK_DEVICE SharedTile<kRows> queries() { return {shared_at(kGatherFp8HeaderBytes)}; }
  // By key, for even and odd tiles. The 16-bit channels of fp8_ds_v4 have a second set.
  static FK_DEVICE SharedTile<kKeys> weights(uint32_t tile, int set) {
    return {shared_at(kWeights + (2 * set + tile % 2) * SharedTile<kKeys>::kSlabBytes)};
  }
  static FK_DEVICE Fp8Tile<kFormat> tile(PipelineState place) {
    return {shared_at(kTiles + place.stage * kKeys * fp8_pitch(kFormat))};
  }
};

// A lane copies a whole key with TMA. cp.async would queue in front of the scorer's loads.
template <Type kFormat, bool kHasRope>
class Fp8Producer {
 public:
  FK_DEVICE explicit Fp8Producer(const GatherParams& params) : params_(params) {}

  FK_DEVICE void attend(const GatherPart& part) {
    const auto keys = keys_of(params_.problem, part, [](const GatherPart& own, int tile) {
      return own.begin + tile * kKeys + own_key();
    });
    Lookahead<2> rows;
    rows.start(keys);
    prefetch_queries(part);
#pragma unroll 1
    for (int index = 0, tiles = tiles_of(part, kKeys); index < tiles;
         ++index, place_.advance(kStages)) {
      rows.prepare(index, keys);
      const uint32_t real = rows.real_keys(index);
      KeyScales<kFormat> scales{};
      if (is_packed(kFormat) && rows.has_row(index) && rows.row().head)
        scales = KeyScales<kFormat>(rows.row().scales(kFormat));
      header().empty[place_.stage].wait(place_.phase ^ 1);
      if (rows.has_row(index)) {
        const int bytes = copy(rows.row());
        if constexpr (is_packed(kFormat)) note(scales);
        if (own_key() % kWarpKeys == 0)
          header().notes[place_.stage].real[own_key() / kWarpKeys] = real;
        arrive_expecting(header().full[place_.stage], bytes);
      }
      __syncwarp();
    }
  }

 private:
  static constexpr int kHeadBytes = head_bytes(kFormat);
  static constexpr int kBytes = kHeadBytes + (kHasRope ? tail_bytes(kFormat) : 0);

  static FK_DEVICE int own_key() { return uint32_t(fresh_thread_id()) % kWarpgroupThreads / 2; }

  // Gives the count of bytes that are on their way.
  FK_DEVICE int copy(LatentRow row) const {
    char* const place = Fp8Memory<kFormat>::tile(place_).at(own_key(), 0);
    if (FK_RARELY(!row.head)) {
#pragma unroll 1
      for (int byte = 0; byte < kBytes; byte += 16) store_as(place + byte, uint4{});
      fence_async_access();
      return 0;
    }
    Barrier& full = header().full[place_.stage];
    const uint64_t policy = params_.config.reads_once ? evict_first() : evict_normally();
    const bool is_whole = is_packed(kFormat) || !kHasRope || row.tail == row.head + kHeadBytes;
    copy_bytes(place, row.head, is_whole ? kBytes : kHeadBytes, full, policy);
    if (FK_RARELY(!is_whole))
      copy_bytes(place + kHeadBytes, row.tail, kBytes - kHeadBytes, full, policy);
    return kBytes;
  }

  FK_DEVICE void note(const KeyScales<kFormat>& scales) const {
    const uint32_t own =
        (__float_as_uint(fmaxf(scales.greatest(), 0x1p-60f)) + 0x7fffff) & 0x7f800000;
    const float inverse = __uint_as_float(0x7f000000 - own);
    TileNotes& notes = header().notes[place_.stage];
    const uint32_t key = own_key();
    KeyNote whole{{0, 0, 0, own}};
#pragma unroll
    for (int group = 0; group < scales.kGroups; ++group) {
      const uint16_t ratio = to_f16(scales[group] * inverse);
      whole.halves[group / 2] |= uint32_t{ratio} << group % 2 * 16;
      notes.ratios[group][key / 32][key % 8 / 2][key % 32 / 8 * 2 + key % 2] = ratio;
    }
    notes.keys[key] = whole;
  }

  FK_DEVICE void prefetch_queries(const GatherPart& part) const {
    const GatherProblem& problem = params_.problem;
    const int row = threadIdx.x % kWarpgroupThreads / 2;
    const char* first = problem.row_in(problem.q, part, row) + threadIdx.x % 2 * 128;
#pragma unroll
    for (int byte = 0; byte < 2 * (kLatentDim + kRopeDim); byte += 256)
      prefetch_line_if(row < part.rows && byte + int(threadIdx.x % 2 * 128) < 2 * problem.dim(),
                       first + byte);
  }

  const GatherParams& params_;
  PipelineState place_;
};

}  // namespace fatattn::kernels::gather
