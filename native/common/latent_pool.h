// A cache of mla or of select_keys, in any of their formats. fatattn.h has the packed layouts.
#pragma once

#include "common/views.h"
#ifdef __CUDACC__
#include "fatkernels/ptx/copy.cuh"
#endif

namespace fatattn {

// A token has a head, which starts with its e4m3 channels, and a tail. Scales or bf16 channels are
// at the end of the head, and the others are the tail.
struct PackedFormat {
  int channels, fp8_channels;
  int group;  // the channels that share a scale
  int head_bytes, tail_bytes;
  bool has_tails_apart;  // after all of the page's heads

  FK_HD constexpr int bytes() const { return head_bytes + tail_bytes; }
};

FK_HD constexpr PackedFormat packed_format(Type format) {
  if (format == Type::kDsMla) return {576, 512, 128, 528, 128, false};
  if (format == Type::kDsV4) return {512, 448, 64, 576, 8, true};
  return {128, 128, 128, 128, 4, true};
}

// In a plain format, the tail is the rope channels.
struct LatentRow {
  char* head;
  char* tail;

  FK_HD char* bf16_channels(Type format) const { return format == Type::kDsV4 ? head + 448 : tail; }
  FK_HD char* scales(Type format) const { return format == Type::kDsMla ? head + 512 : tail; }
};

struct LatentPool {
  struct Array {
    char* data;
    int64_t page_stride, token_stride, channel_stride;

    template <class Int>
    FK_HD char* at(Int page, Int token) const {
      return data + offset_of(page, page_stride) + offset_of(token, token_stride);
    }
  } heads, tails;
  int64_t pages, page_size;
  Type format;
  int32_t channels, head_channels;
  bool is_aligned;  // for copies of 16 bytes

  FK_HD explicit operator bool() const { return format != Type::kNone; }

  template <class Int>
  FK_HD LatentRow row(Int page, Int token) const {
    return {heads.at(page, token), tails.at(page, token)};
  }

  FK_HD float value(const LatentRow& of, int channel) const {
    if (!is_packed(format)) {
      const char* element =
          channel < head_channels
              ? of.head + offset_of(channel, heads.channel_stride)
              : of.tail + offset_of(channel - head_channels, tails.channel_stride);
      return format == Type::kE4m3 ? from_e4m3(load_as<uint8_t>(element))
                                   : load_float(format, element);
    }
    if (const int past = channel - packed_format(format).fp8_channels; past >= 0)
      return from_bf16(load_as<uint16_t>(of.bf16_channels(format) + 2 * past));
    const char* scales = of.scales(format);
    const float scale =
        format == Type::kDsV4
            ? bit_cast<float>(uint32_t{load_as<uint8_t>(scales + channel / 64)} << 23)
            : load_as<float>(scales + channel / 128 * 4);
    return from_e4m3(load_as<uint8_t>(of.head + channel)) * scale;
  }

  double token_bytes() const {
    return is_packed(format) ? packed_format(format).bytes() : double(row_bytes(format, channels));
  }
};

// Or else zero. On a GPU it has no branch, so nothing waits for it before its first use.
FK_HD uint32_t load_word_if(bool is_wanted, const char* start, int64_t offset) {
#ifdef __CUDA_ARCH__
  return ptx::load_if(is_wanted, start + offset, 0u);
#else
  return is_wanted ? load_as<uint32_t>(start + offset) : 0;
#endif
}

// The sequence that a packed token belongs to, or -1. Unless `is_exact`, it is 0 for any.
FK_HD int32_t sequence_of(const Indices& offsets, int32_t count, int32_t token, bool is_exact) {
  const bool is_inside = token >= offsets.at(0) && token < offsets.at(count);
  int32_t found = 0;
  // All lanes take the same steps.
  FK_ROLLED
  for (int32_t step = is_exact ? 1 << bit_width(count) >> 1 : 0; step > 0; step /= 2)
    found += offsets.at(fk::min(found + step, count)) <= token && found + step < count ? step : 0;
  return is_inside ? found : -1;
}

}  // namespace fatattn
