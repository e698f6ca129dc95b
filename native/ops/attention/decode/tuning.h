// The settings of the decode kernels, by architecture.
#pragma once

#include "common/namespace.h"
#include "fatkernels/runtime/target.h"
#include "tuning/cards.h"

namespace fatattn {

// Shared memory and registers may cut it.
struct Occupancy {
  int blocks;  // per multiprocessor
  int warps;   // per block
};

// How one kind of cache is streamed.
struct StreamTuning {
  // One block per multiprocessor leaves fewer parts to combine; two hide each other's turnovers.
  // A short call leaves room for the next one's blocks, which can then plan in good time.
  Occupancy short_call, few_requests, many_requests;
  int one_round_warps;           // the most, where that gives every tile its own warp
  int short_kilobytes;           // per multiprocessor, up to which a call is short
  int prefetch_kilobytes;        // per block, while the previous kernel finishes
  int short_prefetch_kilobytes;  // the same, in a short call
  int min_part_kilobytes;        // of cache; a smaller part costs more to combine than it saves
  int many_parts_kilobytes;      // the same, for a request in more than 16 parts
  int segment_kilobytes;         // what a block could have read while it turns to another request
  int stagger_cycles;            // from the first range's start to the last one's
};

struct DecodeTuning {
  StreamTuning plain;   // 16-bit and fp8 caches, where latency must be covered
  StreamTuning light;   // the same, with tiles of up to 4 KB
  StreamTuning packed;  // blocks and the simt tier, where arithmetic needs more warps
  StreamTuning heavy;   // q8_0 of several heads in tiles over 4 KB, which memory holds back first
};

constexpr StreamTuning kPlain{
    .short_call = {.blocks = 1, .warps = 6},
    .few_requests = {.blocks = 1, .warps = 8},
    .many_requests = {.blocks = 2, .warps = 4},
    .one_round_warps = 12,
    .short_kilobytes = 256,
    .prefetch_kilobytes = 64,
    .short_prefetch_kilobytes = 64,
    .min_part_kilobytes = 64,
    .many_parts_kilobytes = 128,
    .segment_kilobytes = 160,
    .stagger_cycles = 0,
};

constexpr StreamTuning kPacked{
    .short_call = {.blocks = 1, .warps = 16},
    .few_requests = {.blocks = 1, .warps = 12},
    .many_requests = {.blocks = 2, .warps = 6},
    .one_round_warps = 16,
    .short_kilobytes = 320,
    .prefetch_kilobytes = 0,
    .short_prefetch_kilobytes = 0,
    .min_part_kilobytes = 32,
    .many_parts_kilobytes = 32,
    .segment_kilobytes = 64,
    .stagger_cycles = 0,
};

constexpr StreamTuning kHeavy{
    .short_call = {.blocks = 1, .warps = 16},
    .few_requests = {.blocks = 1, .warps = 8},
    .many_requests = {.blocks = 2, .warps = 4},
    .one_round_warps = 16,
    .short_kilobytes = 320,
    .prefetch_kilobytes = 0,
    .short_prefetch_kilobytes = 0,
    .min_part_kilobytes = 32,
    .many_parts_kilobytes = 32,
    .segment_kilobytes = 64,
    .stagger_cycles = 0,
};

// Faster memory wants more bytes in flight.
constexpr StreamTuning kFastPlain{
    .short_call = {.blocks = 1, .warps = 6},
    .few_requests = {.blocks = 1, .warps = 8},
    .many_requests = {.blocks = 2, .warps = 6},
    .one_round_warps = 12,
    .short_kilobytes = 192,
    .prefetch_kilobytes = 128,
    .short_prefetch_kilobytes = 48,
    .min_part_kilobytes = 64,
    .many_parts_kilobytes = 128,
    .segment_kilobytes = 160,
    .stagger_cycles = 12800,
};

constexpr StreamTuning kFastLight{
    .short_call = {.blocks = 1, .warps = 12},
    .few_requests = {.blocks = 1, .warps = 16},
    .many_requests = {.blocks = 2, .warps = 6},
    .one_round_warps = 12,
    .short_kilobytes = 192,
    .prefetch_kilobytes = 128,
    .short_prefetch_kilobytes = 48,
    .min_part_kilobytes = 64,
    .many_parts_kilobytes = 128,
    .segment_kilobytes = 160,
    .stagger_cycles = 12800,
};

constexpr StreamTuning kFastPacked{
    .short_call = {.blocks = 1, .warps = 16},
    .few_requests = {.blocks = 1, .warps = 12},
    .many_requests = {.blocks = 2, .warps = 8},
    .one_round_warps = 16,
    .short_kilobytes = 320,
    .prefetch_kilobytes = 0,
    .short_prefetch_kilobytes = 0,
    .min_part_kilobytes = 32,
    .many_parts_kilobytes = 32,
    .segment_kilobytes = 64,
    .stagger_cycles = 0,
};

constexpr DecodeTuning kDecode{
    .plain = kPlain,
    .light = kPlain,
    .packed = kPacked,
    .heavy = kHeavy,
};
constexpr DecodeTuning kFastDecode{
    .plain = kFastPlain,
    .light = kFastLight,
    .packed = kFastPacked,
    .heavy = kFastPacked,
};

constexpr StreamTuning derived_stream(const CardFacts& card, StreamTuning row, int lone_warps) {
  for (int* kilobytes :
       {&row.short_kilobytes, &row.prefetch_kilobytes, &row.short_prefetch_kilobytes,
        &row.min_part_kilobytes, &row.many_parts_kilobytes, &row.segment_kilobytes})
    *kilobytes = read_meanwhile(card, *kilobytes);
  if (has_room_for_two_blocks(card)) return row;
  row.short_call = row.few_requests = row.many_requests = {.blocks = 1, .warps = lone_warps};
  row.short_kilobytes = 0;
  return row;
}

constexpr DecodeTuning derived_decode(const CardFacts& card) {
  const StreamTuning plain = derived_stream(card, kPlain, 8);
  return {plain, plain, derived_stream(card, kPacked, 16), derived_stream(card, kHeavy, 16)};
}

constexpr TuningRow<DecodeTuning> kDecodeTuning[] = {
    {.sm = 61, .values = kDecode},
    {.sm = 75, .values = derived_decode(kT4)},
    {.sm = 80, .values = derived_decode(kA100)},
    {.sm = 86, .values = derived_decode(kRtx3090)},
    {.sm = 87, .values = derived_decode(kOrin)},
    {.sm = 89, .values = derived_decode(kRtx4090)},
    {.sm = 90, .values = kDecode},
    {.sm = 90, .card = "H200", .values = kFastDecode},
    {.sm = 100, .values = kDecode},
    {.sm = 120, .values = derived_decode(kRtx5090)},
};

}  // namespace fatattn
