// Turns a cell of a tile, which is one row of one slab, into the working type where it lies. So a
// cache of any format needs no more shared memory, and no lane touches another's bytes.
#pragma once

#include "common/fp8.cuh"
#include "fatkernels/ptx/tile.cuh"
#include "ops/attention/common/block_unpacker.cuh"
#include "ops/attention/prefill/params.h"

namespace fatattn::kernels::prefill {

// A narrow format arrives as the aligned 16-byte chunks that cover its 64 channels. This later
// chunk notes how many bytes come before them.
constexpr int kLeadChunk = 7;

class Cell {
 public:
  // The address is that of its first chunk, under the swizzle.
  FK_DEVICE explicit Cell(char* first) : first_(int(first - shared_at(0))) {}

  template <Type kFormat>
  FK_DEVICE void fp8_to_f16(bool is_aligned) const {
    uint32_t words[20];
    load<0, 4>(words);
    if (FK_RARELY(!is_aligned)) {
      load<4, 5>(words);
      drop_if<2, 16>(lead() & 8, words);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t early = words[2 * i], late = words[2 * i + 1];
      store(i, {{unpack_fp8<kFormat, 0, 1>(early), unpack_fp8<kFormat, 2, 3>(early),
                 unpack_fp8<kFormat, 0, 1>(late), unpack_fp8<kFormat, 2, 3>(late)}});
    }
  }

  template <Type kFormat>
  FK_DEVICE void blocks_to_f16(int headroom) const {
    constexpr int kBytes = block_bytes(kFormat), kWords = kBytes / 2 + 1;
    constexpr int kChunks = ceil_div(kWords + 3, 4);
    uint32_t words[4 * kChunks];
    const int before = lead();
    load<0, kChunks>(words);
    drop_if<2, kWords + 1>(before & 8, words);
    drop_if<1, kWords>(before & 4, words);
    const uint32_t skew = (before & 2) * 0x1111;
    // Among the four bytes from an even offset.
    const auto pick = [&](int offset, uint32_t selector) {
      return pick_bytes(words[offset / 4], words[fk::min(offset / 4 + 1, kWords - 1)],
                        selector + offset % 4 * 0x1111 + skew);
    };
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      const int start = block * kBytes, payload = start + payload_offset(kFormat);
      const uint32_t head = pick(start, 0x3210),
                     fifths = pick(start + fifth_bits_offset(kFormat), 0x3210);
      const BlockUnpacker<kFormat, 2> unpack({head, head >> 16, fifths, fifths >> 16},
                                             {head, head >> 16, fifths >> 1, fifths >> 17},
                                             headroom);
      const auto four = [&](int channel) {
        const int later = kFormat == Type::kQ8_0 ? 16 : 0;
        return unpack(pick(payload + channel, 0x3120), pick(payload + channel + later, 0x3120),
                      channel);
      };
#pragma unroll
      for (int vec8 = 0; vec8 < 2; ++vec8) {
        const Unpacked a = four(8 * vec8), b = four(8 * vec8 + 4);
        store(4 * block + vec8, {{a.low[0], a.low[1], b.low[0], b.low[1]}});
        store(4 * block + vec8 + 2, {{a.high[0], a.high[1], b.high[0], b.high[1]}});
      }
    }
  }

  // From the other 16-bit type.
  template <bool kToBf16>
  FK_DEVICE void to_16bit() const {
#pragma unroll 4
    for (int i = 0; i < 8; ++i) store(i, repacked<kToBf16>(load_as<Words<16>>(chunk(i))));
  }

  FK_DEVICE void clear_from(int channel) const {
#pragma unroll
    for (int i = 1; i < 8; ++i) store_shared_if(kVec8 * i >= channel, chunk(i), Words<16>{});
  }

 private:
  FK_DEVICE char* chunk(int index) const { return shared_at(first_ ^ 16 * index); }
  FK_DEVICE int lead() const { return load_as<int>(chunk(kLeadChunk)); }
  FK_DEVICE void store(int index, Words<16> vec8) const { store_as(chunk(index), vec8); }

  template <int kFirst, int kEnd>
  FK_DEVICE void load(uint32_t* words) const {
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      const auto loaded = load_as<Words<16>>(chunk(i));
#pragma unroll
      for (int j = 0; j < 4; ++j) words[4 * i + j] = loaded.word[j];
    }
  }

  template <int kDropped, int kKept>
  static FK_DEVICE void drop_if(bool condition, uint32_t* words) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) {
      words[i] = __float_as_uint(
          pick_if(condition, __uint_as_float(words[i + kDropped]), __uint_as_float(words[i])));
    }
  }

  int first_;
};

}  // namespace fatattn::kernels::prefill
