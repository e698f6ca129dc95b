// Turns the parts' sums into the output. Each part leaves them in its slot of the workspace, waits
// for the others, and then takes a slice of the cells. It copies all parts of those to shared
// memory at once, so that takes one trip to L2 whatever their count.
#pragma once

#include "ops/attention/common/arrivals.cuh"
#include "ops/attention/common/epilogue.cuh"
#include "ops/attention/common/records.cuh"
#include "ops/attention/wave/loader.cuh"

namespace fatattn::kernels::wave {

// Exact for the small counts here, in three instructions.
class SmallDivisor {
 public:
  FK_DEVICE explicit SmallDivisor(int value) : inverse_(quick_divide(1, float(value))) {}
  FK_DEVICE int quotient(int dividend) const { return int((float(dividend) + 0.5f) * inverse_); }

 private:
  float inverse_;
};

template <const WaveVariant& kVariant, bool kIsBf16>
class Ending {
 public:
  // The block has `rows` rows of the request, from `first_row`.
  FK_DEVICE Ending(const WaveParams& params, const Share& share, int32_t first_row, int rows)
      : params_(params), share_(share), first_row_(first_row), rows_(rows) {}

  // The first warp calls this, where it would wait anyway.
  FK_DEVICE void open() const {
    if (threadIdx.x == 0 && share_.parts > 1) arrivals().open(arrivals().peek());
    __syncwarp();
  }

  FK_DEVICE void publish_if(bool is_wanted, int row, SoftmaxState state) const {
    store_if(is_wanted, slot(share_.part) + kSlotStatesOffset + 8 * row, bit_cast<Words<8>>(state));
  }

  // A warp's 16 rows. Each 16 channels stay in the order that its lanes hold them in.
  template <int kTiles>
  FK_DEVICE void publish(int first_row, int first_channel, const Accumulator (&sums)[kTiles],
                         float factor) const {
    // Opaque, or ptxas would keep the sums in this order, and move them for every product.
    factor = __int_as_float(uniform(__float_as_int(factor)));
    const int row = first_row + fragment_row();
    char* first = slot(share_.part) + params_.sums_offset +
                  4 * (row * kRowFloats + first_channel + 4 * fragment_column());
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const int half = i % 2, tile = i - half;
      const float *low = sums[tile].value + 2 * half, *high = sums[tile + 1].value + 2 * half;
      store_if(row + 8 * half < rows_, first + 32 * (half * kRowFloats + tile),
               bit_cast<uint4>(
                   float4{low[0] * factor, low[1] * factor, high[0] * factor, high[1] * factor}));
    }
  }

  // The whole block calls this, after publishing.
  FK_DEVICE void finish() const {
    const int parts = share_.parts, cells = rows_ * kRowCells;
    const int slice = SmallDivisor(parts).quotient(cells + parts - 1);
    sync_block();
    if (warp_id() == 0) {
      // Parts drift further apart, the longer they are.
      const int polls = kLeastPolls + (share_.keys.end - share_.keys.begin) / kTileKeys;
      const int verdict =
          parts > 1 ? arrivals().arrive(parts, true, true, polls) : Arrivals::kOwnSlice;
      if (lane_id() == 0) header().verdict = verdict;
    }
    sync_block();
    const int verdict = uniform(header().verdict);
    const bool takes_all = verdict == Arrivals::kEverything;
    int first = takes_all ? 0 : share_.part * slice;
    const int end = takes_all                       ? cells
                    : verdict == Arrivals::kNothing ? 0
                                                    : fk::min(first + slice, cells);
#pragma unroll 1
    for (; first < end; first += slice) {
      const int count = fk::min(slice, end - first);
      fetch(first, count);
      sync_block();
      merge(first, count);
      sync_block();
    }
  }

 private:
  static constexpr int kThreads = kVariant.threads, kRowCells = kVariant.row_cells();
  static constexpr int kRowFloats = kRowCells * kCellChannels;
  static constexpr int kCellBytes = kRecordBytes<kCellChannels>, kMostSets = 16;
  static constexpr int kLeastPolls = 256;

  static FK_DEVICE int quad() { return threadIdx.x % 16; }

  FK_DEVICE char* slot(int part) const {
    const uint32_t index = (blockIdx.y - share_.part + part) * gridDim.x + blockIdx.x;
    return params_.slots + index * params_.slot_bytes;
  }
  FK_DEVICE Arrivals arrivals() const { return Arrivals(reinterpret_cast<uint64_t*>(slot(0))); }

  // Half a warp copies each part of a cell. A cell's parts follow one another.
  FK_DEVICE void fetch(int first, int count) const {
    const int parts = share_.parts, items = count * parts;
    const SmallDivisor by_parts(parts);
#pragma unroll 1
    for (int base = 0; base < items; base += kThreads / 16) {
      const int item = base + threadIdx.x / 16, index = by_parts.quotient(item);
      const uint32_t cell = first + index;
      const char* source = slot(item - index * parts);
      char* target = shared_at(kWaveHeaderBytes + item * kCellBytes);
      const bool is_written = cell % kRowCells * kCellChannels + 4 * quad() < kVariant.dim;
      copy_if<uint4>(item < items && is_written, target + 16 * quad(),
                     source + (params_.sums_offset + 4 * kCellChannels * cell + 16 * quad()));
      copy_if<uint2>(item < items && quad() == 0, target + 4 * kCellChannels,
                     source + (kSlotStatesOffset + cell / kRowCells * 8));
    }
    commit_copies();
    wait_for_copies<0>();
  }

  // A warp takes two cells, and up to 16 of their parts. If there are more, each 16 take the place
  // of their first, and those are merged in turn.
  FK_DEVICE void merge(int first, int count) const {
    const int pairs = (count + 1) / 2;
    const SmallDivisor by_pairs(pairs);
#pragma unroll 1
    for (int sets = share_.parts, stride = kCellBytes;; stride *= kMostSets) {
      const int batches = ceil_div(uint32_t(sets), kMostSets);
#pragma unroll 1
      for (int task = warp_id(); task < pairs * batches; task += kThreads / kWarpSize) {
        const int batch = uniform(by_pairs.quotient(task));
        const int index = 2 * (task - batch * pairs) + lane_id() / 16;
        const int start = kWaveHeaderBytes + fk::min(index, count - 1) * share_.parts * kCellBytes +
                          batch * kMostSets * stride;
        const Partial total = merged_records<kCellChannels>(
            {start, stride, fk::min(sets - batch * kMostSets, kMostSets)}, 0, 4 * quad());
        if (batches == 1) {
          write(total, index < count, first + index);
          continue;
        }
        __syncwarp();
        if (index < count) store_as(shared_at(start + 16 * quad()), bit_cast<uint4>(total.sums));
        if (index < count && quad() == 0)
          store_as(shared_at(start + 4 * kCellChannels), total.state);
      }
      if (batches == 1) return;
      sets = batches;
      sync_block();
    }
  }

  FK_DEVICE void write(Partial total, bool is_real, uint32_t cell) const {
    const int32_t row = first_row_ + fk::min<int>(cell / kRowCells, rows_ - 1);
    const int channel =
        cell % kRowCells * kCellChannels + quad() / 4 * 16 + traded_channel(quad() % 4);
    RowTarget target;
    target.sink = -kInfinity;
    if (FK_RARELY(params_.sinks.is_array()))
      target.sink = params_.sinks.at(Share::head(params_, row));
    const auto [normalizer, lse] = target.finish(total.state);
    total.scale_sums(normalizer);
    const float* x = total.sums;
    store_if(is_real && 2 * channel < params_.out.bytes,
             share_.row_of(params_, params_.out, row) + 2 * channel,
             traded(quad() % 2, pack<kIsBf16>(x[0], x[1]), pack<kIsBf16>(x[2], x[3])));
    store_if(is_real && channel == 0 && params_.lse.data, share_.row_of(params_, params_.lse, row),
             bit_cast<Words<4>>(lse));
  }

  const WaveParams& params_;
  const Share& share_;
  const int32_t first_row_;
  const int rows_;
};

}  // namespace fatattn::kernels::wave
