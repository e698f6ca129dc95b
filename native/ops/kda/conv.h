// The short causal convolution that precedes the delta rule. The CPU and the GPU run this code.
#pragma once

#include "ops/kda/activation.h"
#include "ops/kda/sequences.h"

namespace fatattn {

constexpr int kMostTaps = 4, kHistory = kMostTaps - 1;
constexpr int kConvRun = 32;  // tokens in a task

// A task is a run of one sequence's tokens. The first run of each sequence has a task of its own,
// which alone reads and writes the state. The other tasks lie evenly along the token axis.
struct ConvProblem : Sequences {
  Rows x, out;
  Rows weight;  // by [0, tap]
  Rows bias;
  Rows state;  // by [slot, column]
  const char* has_state;
  int64_t has_state_stride;
  int32_t taps;
  Activation activation;
  bool has_flags;  // a query may name has_state without pointing at it

  FK_HD int channels() const { return int(x.layout.channels); }
  FK_HD int64_t later_runs() const { return fk::max<int64_t>(max_tokens - 1, 0) / kConvRun; }
  FK_HD int64_t tasks() const { return sequences() + (cu_seqlens ? 1 : batch) * later_runs(); }

  // Of a packed token. Tokens of no sequence belong to `batch` or `batch + 1`, as in sequence().
  FK_HD int64_t owner(int64_t token) const {
    int64_t low = -1, high = batch + 1;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (cu_seqlens.at(middle) <= token ? low : high) = middle;
    }
    return low < 0 ? batch + 1 : low;
  }
};

// Four neighbouring channels of aligned rows of kType; or with no type, one channel of any rows.
template <Type kType>
class ConvChannels {
 public:
  static constexpr int kCount = kType == Type::kNone ? 1 : 4;

  FK_HD ConvChannels(const ConvProblem& problem, int channel)
      : problem_(problem), channel_(channel) {
    FK_UNROLL
    for (int tap = 0; tap < kMostTaps; ++tap)
      fetch(weights_[tap], is_tap(tap), problem.weight, 0, tap - skipped_taps());
    fetch(bias_, bool(problem.bias), problem.bias, 0, 0);
  }

  FK_HD void run(int64_t task) {
    const ConvProblem& p = problem_;
    const bool is_first = task < p.sequences();
    int64_t index = task, begin = 0, end = kConvRun;
    if (FK_RARELY(!is_first)) {
      const int64_t later = task - p.sequences();
      begin = (later % p.later_runs() + 1) * kConvRun;
      index = p.cu_seqlens ? p.owner(begin) : later / p.later_runs();
      if (index >= p.sequences()) return;
    }
    const int32_t oldest = p.last_accepted(index);
    const bool is_flagged =
        !p.has_flags || index >= p.batch || p.has_state[index * p.has_state_stride];
    sequence_ = p.sequence(index);
    if (!is_first) {
      end = begin - sequence_.first + kConvRun;
      begin = fk::max<int64_t>(end - kConvRun, kConvRun);
    }
    end = fk::min(end, sequence_.tokens);

    const bool has_state = is_first && p.state && !sequence_.is_padding();
    Raw before[kHistory];
    Bits stored[kHistory];
    FK_UNROLL
    for (int i = 0; i < kHistory; ++i) {
      before[i] = input(!is_first && begin < end, begin - kHistory + i);
      fetch(stored[i], has_state && is_flagged && is_tap(i), p.state, sequence_.slot,
            oldest + i - skipped_taps());
    }
    Raw batch[kBatch];
    fetch_batch(batch, begin, end);
    Values history[kHistory];
    FK_UNROLL
    for (int i = 0; i < kHistory; ++i)
      history[i] = is_first ? decoded(stored[i], p.state) : decoded(before[i]);
    convolve(history, batch, begin, end);
    if (has_state) keep(history);
  }

 private:
  static constexpr int kBatch = kCount == 1 ? 4 : 8;  // tokens whose loads fly together
  using Raw = Words<kCount == 1 ? 4 : 8>;
  using Bits = Words<4 * kCount>;
  struct Values {
    float at[kCount];
  };

  // A narrower kernel is the last of the taps.
  FK_HD int skipped_taps() const { return kMostTaps - problem_.taps; }
  FK_HD bool is_tap(int tap) const { return tap >= skipped_taps(); }

  FK_HD int64_t offset(const Rows& rows, int64_t outer, int64_t token, int i = 0) const {
    // Unsigned, as any negative slot marks padding, whose offset is never used.
    return int64_t(uint64_t(outer) * rows.outer_stride + token * rows.token_stride +
                   offset_of(channel_ + i, rows.layout.channel_stride));
  }
  FK_HD char* address(const Rows& rows, int64_t outer, int64_t token, int i = 0) const {
    return rows.data + offset(rows, outer, token, i);
  }

  FK_HD void fetch(Bits& bits, bool is_wanted, const Rows& rows, int64_t outer,
                   int64_t token) const {
    FK_UNROLL
    for (int i = 0; i < kCount; ++i) {
      bits.word[i] = load_float_bits_if(is_wanted, rows.layout.format, rows.data,
                                        offset(rows, outer, token, i));
    }
  }

  static FK_HD Values decoded(const Bits& bits, const Rows& rows) {
    Values values;
    FK_UNROLL
    for (int i = 0; i < kCount; ++i) values.at[i] = widened(rows.layout.format, bits.word[i]);
    return values;
  }

  FK_HD Raw input(bool is_wanted, int64_t token) const {
    Raw raw{};
    if constexpr (kCount == 1) {
      fetch(raw, is_wanted, problem_.x, sequence_.outer, sequence_.first + token);
    } else if (is_wanted) {
      raw = load_as<Raw>(address(problem_.x, sequence_.outer, sequence_.first + token));
    }
    return raw;
  }

  FK_HD Values decoded(const Raw& raw) const {
    if constexpr (kCount == 1) {
      return decoded(raw, problem_.x);
    } else {
      Values values;
      FK_UNROLL
      for (int i = 0; i < kCount; ++i)
        values.at[i] = decode_element<kType>(raw.word[i / 2] >> i % 2 * 16);
      return values;
    }
  }

  FK_HD void output(int64_t token, const Values& y) const {
    char* target = address(problem_.out, sequence_.outer, sequence_.first + token);
    if constexpr (kCount == 1) {
      store_float(problem_.out.layout.format, target, y.at[0]);
    } else {
      store_as(target, Raw{{to_pair(kType, y.at[0], y.at[1]), to_pair(kType, y.at[2], y.at[3])}});
    }
  }

  FK_HD void fetch_batch(Raw (&batch)[kBatch], int64_t first, int64_t end) const {
    FK_UNROLL
    for (int t = 0; t < kBatch; ++t) batch[t] = input(first + t < end, first + t);
  }

  // `batch` holds the first tokens.
  FK_HD void convolve(const Values (&history)[kHistory], Raw (&batch)[kBatch], int64_t begin,
                      int64_t end) const {
    const Values bias = decoded(bias_, problem_.bias);
    Values weights[kMostTaps], window[kMostTaps];
    FK_UNROLL
    for (int tap = 0; tap < kMostTaps; ++tap) {
      weights[tap] = decoded(weights_[tap], problem_.weight);
      window[tap] = history[fk::max(tap - 1, 0)];
    }
    for (int64_t first = begin;; fetch_batch(batch, first, end)) {
      FK_UNROLL
      for (int t = 0; t < kBatch; ++t) {
        Values y = bias;
        FK_UNROLL
        for (int tap = 0; tap < kMostTaps; ++tap) {
          window[tap] = tap < kHistory ? window[tap + 1] : decoded(batch[t]);
          FK_UNROLL
          for (int i = 0; i < kCount; ++i)
            if (is_tap(tap)) y.at[i] = fmaf(weights[tap].at[i], window[tap].at[i], y.at[i]);
        }
        FK_UNROLL
        for (float& value : y.at)
          value = sequence_.is_padding() ? 0 : activated(problem_.activation, value);
        if (first + t < end) output(first + t, y);
      }
      if ((first += kBatch) >= end) return;
    }
  }

  // The inputs that any next token needs. With drafts, that may follow any of these tokens.
  FK_HD void keep(const Values (&history)[kHistory]) const {
    const ConvProblem& p = problem_;
    const int64_t tokens =
        p.drafts ? fk::min<int64_t>(sequence_.tokens, p.drafts) : sequence_.tokens;
    if (p.drafts && tokens == 0) return;
    const int64_t oldest = (p.drafts ? 1 : tokens) - (p.taps - 1);
    FK_ROLLED
    for (int64_t token = oldest; token < tokens; ++token) {
      const Values fresh = decoded(input(token >= 0, token));
      FK_UNROLL
      for (int i = 0; i < kCount; ++i) {
        float value = fresh.at[i];
        FK_UNROLL
        for (int age = 1; age <= kHistory; ++age)
          if (token == -age) value = history[kHistory - age].at[i];
        store_float(p.state.layout.format, address(p.state, sequence_.slot, token - oldest, i),
                    value);
      }
    }
  }

  const ConvProblem& problem_;
  const int channel_;
  Bits weights_[kMostTaps], bias_;
  Sequence<int64_t> sequence_;
};

}  // namespace fatattn
