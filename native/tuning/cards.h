// The data sheets from which settings are derived for cards that have never been measured.
#pragma once

#include "common/namespace.h"

namespace fatattn {

struct CardFacts {
  int multiprocessors, gigabytes_per_second, l2_megabytes, shared_kilobytes;
};

constexpr CardFacts kH100{132, 3350, 50, 228};
constexpr CardFacts kT4{40, 320, 4, 64};
constexpr CardFacts kA100{108, 2039, 40, 164};
constexpr CardFacts kRtx3090{82, 936, 6, 100};
constexpr CardFacts kOrin{16, 205, 4, 164};
constexpr CardFacts kRtx4090{128, 1008, 72, 100};
constexpr CardFacts kRtx5090{170, 1792, 96, 100};

// What one of the card's multiprocessors reads while one of an H100's reads `amount`. Latencies
// differ little between cards, so a fixed delay is worth that much.
constexpr int read_meanwhile(const CardFacts& card, int amount) {
  return ceil_div(amount * card.gigabytes_per_second * kH100.multiprocessors,
                  kH100.gigabytes_per_second * card.multiprocessors);
}

// With less, a second block would only halve the first.
constexpr bool has_room_for_two_blocks(const CardFacts& card) {
  return card.shared_kilobytes > 128;
}

}  // namespace fatattn
