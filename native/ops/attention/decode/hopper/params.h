// What the host tells the Hopper decode kernel, and the variants that exist.
//
// The grid is parts x streams x requests. A stream is one KV head and one block of its rows.
#pragma once

#include "ops/attention/decode/params.h"

namespace fatattn {

// `specialized` is the type of K and V. With none, they are blocks of any two kinds.
constexpr DecodeVariant kHopperVariants[] = {
    {64, 8, 512, Type::kBf16},   {64, 16, 512, Type::kBf16},  {64, 32, 256, Type::kBf16},
    {128, 8, 512, Type::kBf16},  {128, 16, 384, Type::kBf16}, {128, 32, 256, Type::kBf16},
    {256, 8, 256, Type::kBf16},  {256, 16, 256, Type::kBf16},

    {64, 8, 512, Type::kF16},    {64, 16, 512, Type::kF16},   {64, 32, 256, Type::kF16},
    {128, 8, 512, Type::kF16},   {128, 16, 384, Type::kF16},  {128, 32, 256, Type::kF16},
    {256, 8, 256, Type::kF16},   {256, 16, 256, Type::kF16},

    {64, 8, 512, Type::kE4m3},   {64, 16, 512, Type::kE4m3},  {128, 8, 512, Type::kE4m3},
    {128, 16, 384, Type::kE4m3}, {128, 32, 256, Type::kE4m3}, {256, 8, 256, Type::kE4m3},

    {64, 8, 512, Type::kQ8_0},   {128, 8, 512, Type::kQ8_0},  {128, 16, 384, Type::kQ8_0},
    {256, 8, 256, Type::kQ8_0},

    {64, 8, 512, Type::kQ4_0},   {128, 8, 512, Type::kQ4_0},  {128, 16, 384, Type::kQ4_0},
    {256, 8, 256, Type::kQ4_0},

    {64, 8, 512, Type::kNone},   {64, 16, 384, Type::kNone},  {128, 8, 512, Type::kNone},
    {128, 16, 384, Type::kNone}, {256, 8, 256, Type::kNone},
};

FK_HD constexpr bool holds_blocks(Type type) { return type == Type::kNone || is_block(type); }

FK_HD constexpr int most_row_bytes(Type type, int dim) {
  return int(row_bytes(type == Type::kNone ? Type::kQ8_0 : type, dim));
}

// Of a row in shared memory. Blocks need room for the bytes before them, and an odd count of chunks
// spreads their rows over the banks.
FK_HD constexpr int hopper_pitch(Type type, int dim) {
  const int bytes = int(row_bytes(type, dim));
  return is_block(type) ? 16 * (ceil_div(bytes + 12, 16) | 1) : fk::max(bytes, 128);
}

constexpr int kMostHopperStages = 4, kMostHopperWarps = 16;
constexpr int kHopperBlockBytes = 512;

// How the parts of a request bring their results together; see ending.cuh.
enum class Meeting : uint8_t { kCounter, kMail, kCluster };

// Shared memory is a region per warp, the queries, the inbox, a DecodeRow per row and the block's
// work. A region holds the warp's stages; its partial result starts where the last one does.
struct HopperConfig {
  uint64_t l2_policy;  // for K and V
  int32_t stages;
  int32_t inbox_offset;
  int32_t last_page;    // in a row of the page table
  int32_t all_queries;  // that a request's may be found among
  bool may_deal;        // the grid has a layer for every request
  Meeting meeting;      // of a dealt request's parts
  Divisor owners;       // the last parts, which finish the rows of a cluster or of mail
  int32_t mailbox_bytes;
  // A batch is dealt unless a request passes this share of all the keys by more than the slack.
  float longest_share, slack_keys;
  uint32_t hiding_word;  // of the mask
};

struct HopperParams {
  HopperConfig hopper;
  DecodeParams decode;
};

// The host checks each fact here, and the kernel takes it for granted.
template <class Problem, class Action>
FK_HD void for_each_hopper_field(Problem& problem, Type type, Action is) {
  if (type != Type::kNone) {
    is(problem.k.layout.format, type);
    is(problem.v.layout.format, type);
  }
  if (type == Type::kBf16) {
    is(problem.q.layout.format, type);
    is(problem.out.layout.format, type);
  }
  is(problem.cu_seqlens_k.is_given, false);
  is(problem.kv_lens.is_wide, false);
  is(problem.cu_seqlens_q.is_wide, false);
  is(problem.q.layout.alignment, 16);
  is(problem.out.layout.alignment, 16);
}

}  // namespace fatattn
