// The stages of the bf16 kernel, and how its adders fill them. A part passes through as the two
// halves of its queries, and then its tiles. Warp w copies a tile's keys w, w + 8 and so on.
#pragma once

#include "common/lookahead.cuh"
#include "fatkernels/ptx/tma.cuh"
#include "fatkernels/ptx/wgmma.cuh"
#include "ops/gather/attend/parts.cuh"

namespace fatattn::kernels::gather {

constexpr int kKeys = kGatherBf16Keys, kStages = kGatherBf16Stages, kRows = kGatherWgmmaRows;
constexpr int kAdderWarps = 8, kAdderThreads = kAdderWarps * kWarpSize;
constexpr int kWarpKeys = kKeys / kAdderWarps;
constexpr int kQueryEntries = 2, kLatentSlabs = kLatentDim / 64;
constexpr int kQuerySlabs = kLatentSlabs / kQueryEntries;  // and then the rope channels
constexpr int kSlabBytes = SharedTile<kKeys>::kSlabBytes;
constexpr uint32_t kAllReal = (1u << 4 * kWarpKeys) - 1;

struct Bf16Header {
  PartQueue queue;
  Barrier full[kStages], weighed[kStages], all_came;
  alignas(8) uint32_t real[kStages][kAdderWarps];  // bit 4j is for a warp's key j
  float2 shrink[kStages][kRows / 2];               // rows g and g + 8 of each warp
  SoftmaxState states[2][kRows];                   // of even and odd parts
};
static_assert(sizeof(Bf16Header) <= 3072);

FK_DEVICE Bf16Header& header() { return *reinterpret_cast<Bf16Header*>(shared_at(0)); }
FK_DEVICE SharedTile<kRows> rope_queries() { return {shared_at(3072)}; }

// By its number among all that the block has had.
struct Entry {
  uint32_t number = 0;
  uint32_t first_stage = uniform(shared_address(shared_at(kGatherBf16HeaderBytes)));

  FK_DEVICE Entry operator+(int steps) const { return {number + steps, first_stage}; }
  FK_DEVICE int stage() const { return number % kStages; }
  FK_DEVICE int phase() const { return number / kStages % 2; }
  FK_DEVICE uint32_t address() const { return first_stage + stage() * kGatherBf16StageBytes; }
  FK_DEVICE char* at(int offset) const {
    return static_cast<char*>(__cvta_shared_to_generic(address() + offset));
  }
  FK_DEVICE SharedTile<kRows> queries() const { return {at(0)}; }

  // `from_start` names a place as if the stage began where shared memory does.
  FK_DEVICE Descriptor moved(Descriptor from_start) const {
    return {from_start.low - Descriptor::start_of(shared_at(0)) + address() / 16, from_start.high};
  }
};

// In a stage. They take the place of the rope channels.
FK_DEVICE int offset_of_weights(int step) { return kLatentSlabs * kSlabBytes + step * kRows * 32; }

template <bool kHasRope>
class StageFiller {
 public:
  static constexpr int kArrivals = kAdderThreads + kAdderWarps;

  FK_DEVICE StageFiller(const GatherProblem& problem, int warp) : problem_(problem), warp_(warp) {}

  FK_DEVICE uint32_t lane() const { return lane_; }

  FK_DEVICE void start_batch() {
    part_ = 0;
    index_ = -kQueryEntries;
  }

  // Before each load.
  FK_DEVICE void look_ahead() {
    if (FK_RARELY(index_ >= 0 && index_ % 4 == 0)) rows_.prepare(index_, keys());
  }

  // Starts the copies of the batch's next entry, if it has one.
  FK_DEVICE void load(Entry entry, int parts) {
    if (FK_RARELY(part_ >= parts)) return;
    if (FK_RARELY(index_ < 0)) {
      load_queries(entry);
    } else {
      load_keys(entry);
    }
    if (++index_ == tiles_) {
      ++part_;
      index_ = -kQueryEntries;
    }
    header().full[entry.stage()].arrive_when_copied();
    if (lane_ == 0) header().full[entry.stage()].arrive();
  }

 private:
  static constexpr int kKeyStep = kAdderWarps * 128;

  // Four lanes share a key, and the last eight have none.
  FK_DEVICE auto keys() const {
    return keys_of(problem_, header().queue.parts[part_], [this](const GatherPart& part, int tile) {
      const int own = lane_ / 4;
      return own < kWarpKeys ? part.begin + tile * kKeys + warp_ + kAdderWarps * own : part.end;
    });
  }

  FK_DEVICE void load_queries(Entry entry) {
    const GatherPart& part = header().queue.parts[part_];
    const int half = index_ + kQueryEntries, lane = fresh_lane_id(), row = 8 * warp_ + lane / 4;
    if (half == 0) {
      rows_.start(keys());
      tiles_ = tiles_of(part, kKeys);
    }
    const int real_row = fk::min(row, part.rows - 1);
    const char* latent = problem_.row_in(problem_.q, part, real_row) + lane % 4 * 16;
    const auto copy = [&](int vec8, const char* source) {
      copy_if<uint4>(true, entry.queries().at(row, vec8 % 8 + lane % 4, vec8 / 8), source);
    };
#pragma unroll
    for (int vec8 = 0; vec8 < 8 * kQuerySlabs; vec8 += 4)
      copy(vec8, latent + half * kLatentDim + 16 * vec8);
    if (!kHasRope || half == 0) return;
    const char* rope = problem_.q_rope
                           ? problem_.row_in(problem_.q_rope, part, real_row) + lane % 4 * 16
                           : latent + 2 * kLatentDim;
#pragma unroll
    for (int vec8 = 0; vec8 < 8; vec8 += 4) copy(8 * kQuerySlabs + vec8, rope + 16 * vec8);
  }

  // In a stage, for the warp's first key.
  FK_DEVICE int offset_of_vec8(int vec8, int slab) const {
    return slab * kSlabBytes + 128 * warp_ + 16 * (vec8 ^ warp_);
  }

  FK_DEVICE void load_keys(Entry entry) {
    char* const head = rows_.head(index_, lane_ / 4);
    const uint32_t real = __ballot_sync(kAllLanes, head != nullptr);
    if (lane_ == 0) header().real[entry.stage()][warp_] = real;
    const uint32_t first = entry.address() + offset_of_vec8(lane_ % 8, lane_ / 8);
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) {
      const uint64_t row = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(head), 4 * key);
      const char* source = stepped(reinterpret_cast<const char*>(row), lane_, 16);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        gather_if<16>(true, (real & 1 << 4 * key) != 0,
                      first + key * kKeyStep + half * 4 * kSlabBytes, source + 512 * half);
    }
    if constexpr (kHasRope) {
      const char* source = stepped(rows_.tail(index_, lane_ / 4), lane_ % 4, 16);
#pragma unroll
      for (int half = 0; half < 8; half += 4) {
        gather_if<16>(
            lane_ < 4 * kWarpKeys, head,
            entry.address() + lane_ / 4 * kKeyStep + offset_of_vec8(half + lane_ % 4, kLatentSlabs),
            source + 16 * half);
      }
    }
  }

  const GatherProblem& problem_;
  const int warp_;
  const uint32_t lane_ = held(lane_id());
  int part_, index_, tiles_ = 0;  // of the next entry; a negative index is of queries
  Lookahead<4> rows_;
};

}  // namespace fatattn::kernels::gather
