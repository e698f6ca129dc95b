// append_kv with per-head norms and rotary embedding, for a token's queries too.
#pragma once

#include "common/pending_index.h"

namespace fatattn {

constexpr int kMaxRotatedDim = 576;

// q, k or v. All but q go to a slot of their cache.
struct RotaryPart {
  Rows from, to;
  Rows norm;  // its weights, if it has one
  HeadValues scale;
  int32_t heads;
  int32_t pairs;  // of channels that turn
  bool is_cached;

  FK_HD int channels() const { return int(from.layout.channels); }
};

struct RotaryProblem {
  RotaryPart parts[3];
  Rows cos, sin;  // by [0, position]
  Indices slots, positions;
  int64_t tokens, slot_count, page_size, table_rows;
  float epsilon;
  bool interleaves;

  bool only_stores() const { return !positions && !parts[0].norm && !parts[1].norm; }
  FK_HD int32_t heads() const { return parts[0].heads + parts[1].heads + parts[2].heads; }
  FK_HD int64_t rows() const { return tokens * heads(); }
};

// One head of one token. The norm's factor is applied last, since turning is linear.
class RotaryRow {
 public:
  // What a channel is made from, as it was loaded: nothing waits for it until it is read.
  struct Pending {
    uint32_t values[2], weights[2];  // its own, and its partner's
    uint32_t cos, sin;
  };

  FK_HD RotaryRow(const RotaryProblem& problem, int64_t index)
      : problem_(problem), token_(index / problem.heads()), head_(int(index % problem.heads())) {
    int which = 0;
    for (int i = 0; i < 2; ++i)
      if (which == i && head_ >= problem.parts[i].heads) head_ -= problem.parts[which++].heads;
    part_ = problem.parts + which;
  }

  FK_HD const RotaryPart& part() const { return *part_; }

  // All three are asked for before any is waited for.
  FK_HD void look_up() {
    const HeadValues& scale = part_->scale;
    const PendingIndex slot(problem_.slots, token_), given(problem_.positions, token_);
    const uint32_t divisor =
        load_float_bits_if(scale.is_array(), scale.type, scale.data, head_ * scale.head_stride);
    slot_ = slot.value();
    divisor_ = scale.is_array() ? widened(scale.type, divisor) : scale.uniform;
    if (divisor_ == 0) divisor_ = kInfinity;  // only zeros can be read back
    const int64_t position = problem_.positions ? given.value() : -1;
    const bool turns = position >= 0 && position < problem_.table_rows;
    position_ = turns ? position : 0;
    pairs_ = turns ? part_->pairs : 0;
  }

  // Null if the row is skipped.
  FK_HD char* target() const {
    if (!part_->is_cached) return part_->to.at<int64_t>(0, token_, head_);
    if (slot_ < 0 || slot_ >= problem_.slot_count) return nullptr;
    return part_->to.at(slot_ / problem_.page_size, slot_ % problem_.page_size, head_);
  }

  FK_HD Pending fetch(int channel) const {
    const bool is_real = channel < part_->channels(), turns = channel < 2 * pairs_;
    const int pair = problem_.interleaves ? channel / 2
                     : is_first(channel)  ? channel
                                          : channel - pairs_;
    const int partner = problem_.interleaves ? channel ^ 1
                        : is_first(channel)  ? channel + pairs_
                                             : pair;
    const bool has_norm = bool(part_->norm);
    return {{bits(is_real, part_->from, token_, head_, channel),
             bits(turns, part_->from, token_, head_, partner)},
            {bits(is_real && has_norm, part_->norm, 0, 0, channel),
             bits(turns && has_norm, part_->norm, 0, 0, partner)},
            bits(turns, problem_.cos, position_, 0, pair),
            bits(turns, problem_.sin, position_, 0, pair)};
  }

  FK_HD float square(const Pending& pending) const {
    const float value = widened(part_->from.layout.format, pending.values[0]);
    return value * value;
  }

  FK_HD float turned(const Pending& pending, int channel) const {
    float values[2];
    FK_UNROLL
    for (int i = 0; i < 2; ++i) {
      values[i] = widened(part_->from.layout.format, pending.values[i]) *
                  (part_->norm ? widened(part_->norm.layout.format, pending.weights[i]) : 1);
    }
    const float cos = widened(problem_.cos.layout.format, pending.cos);
    const float sin = widened(problem_.sin.layout.format, pending.sin);
    const float result = values[0] * cos + values[1] * (is_first(channel) ? -sin : sin);
    return channel < 2 * pairs_ ? result : values[0];
  }

  FK_HD float normalizer(float squares) const {
    return part_->norm ? 1 / sqrtf(squares / float(part_->channels()) + problem_.epsilon) : 1;
  }

  FK_HD float stored(float normalized) const { return normalized / divisor_; }

  // A channel, or in a block format a block, of the values to be stored.
  template <Type kFormat>
  FK_HD void write(char* row, int unit, const float* values) const {
    if constexpr (is_block(kFormat)) {
      float block[kBlockChannels];
      FK_UNROLL
      for (int i = 0; i < kBlockChannels; ++i) block[i] = values[unit * kBlockChannels + i];
      write_block<kFormat>(row + unit * block_bytes(kFormat), block);
    } else {
      write_element<kFormat>(row + unit * part_->to.layout.channel_stride, values[unit]);
    }
  }

  FK_HD int units() const {
    return part_->channels() / (is_block(part_->to.layout.format) ? kBlockChannels : 1);
  }

 private:
  FK_HD bool is_first(int channel) const {
    return problem_.interleaves ? channel % 2 == 0 : channel < pairs_;
  }

  static FK_HD uint32_t bits(bool is_wanted, const Rows& rows, int64_t token, int head,
                             int channel) {
    const int64_t offset =
        token * rows.token_stride + head * rows.head_stride + channel * rows.layout.channel_stride;
    return load_float_bits_if(is_wanted, rows.layout.format, rows.data, offset);
  }

  const RotaryProblem& problem_;
  const RotaryPart* part_;
  int64_t token_, slot_, position_;
  int head_, pairs_;
  float divisor_;
};

}  // namespace fatattn
