// What the host tells the gathering kernels.
//
// The blocks of a gang take neighbouring rows and the same keys, which they share through L2. A
// unit is a gang's rows of one query, or without lists of one request; see common/line.h. Where a
// unit is cut, its parts leave records, and a second kernel merges them.
#pragma once

#include <iterator>

#include "common/line.h"
#include "common/prefetch.h"
#include "ops/gather/problem.h"

namespace fatattn {

struct GatherConfig {
  LinePlan plan;
  Divisor gang_size, unit_rows;
  Divisor grain;       // of the keys
  Divisor row_strips;  // see merge.cuh
  int32_t block_rows;

  // With lists, the host knows the line. Where it has no length, each gang has one even part, or
  // else whole units are dealt in turn.
  Divisor even_parts;
  bool has_even_parts;
  int32_t cluster;  // if its blocks are the even parts of a unit, and need no merge; or else 1
  Stretch listed;
  Line listed_line;
  Divisor units_per_query;

  int32_t slots;  // of records, for each block
  EarlyInput early[3];
  bool reads_once;  // few keys are wanted by another gang
};

// A gang's last unit may be the first part of one, and its first a later part.
enum RecordSlot { kLaterPartSlot, kFirstPartSlot, kParkingSlot };

// Sums, and then their SoftmaxState.
FK_HD constexpr int state_offset(int value_dim) { return round_up(value_dim, 4); }
FK_HD constexpr int record_floats(int value_dim) { return state_offset(value_dim) + 8; }

// What a block leaves for the merge. A slot that it did not use has no parts.
struct alignas(16) CutParts {
  GatherPart in_slot[kParkingSlot];
};

struct GatherParams {
  GatherProblem problem;
  GatherConfig config;
  CutParts* cut_parts;
  float* records;

  FK_HD float* record(int block, int slot, int row) const {
    return records + ((block * config.slots + slot) * config.block_rows + row) *
                         record_floats(problem.value_dim());
  }
};

// ---- simt ----

enum GatherSimtVariant { kGatherSimtVariant, kGatherMergeVariant };
constexpr int kGatherSimtRows = 8, kGatherSimtKeys = 16;
constexpr int kGatherMergeRows = 16, kGatherMergeThreads = 512;

// ---- tensor cores ----
// They take 512 latent channels, which are the values, and 64 rope channels or none. In a variant,
// a 16-bit format stands for q's own type.

constexpr Type kGatherFormats[] = {Type::kBf16, Type::kE4m3, Type::kDsMla, Type::kDsV4};

FK_HD constexpr int head_bytes(Type format) {
  return is_packed(format) ? packed_format(format).head_bytes : kLatentDim * element_bytes(format);
}
FK_HD constexpr int tail_bytes(Type format) {
  return is_packed(format) ? packed_format(format).tail_bytes : kRopeDim * element_bytes(format);
}

FK_HD constexpr int tail_offset(Type format) { return round_up(head_bytes(format), 32); }

// On mma.sync, a variant is 2 * format + is_bf16. Teams of eight warps take tiles in turn.
constexpr int kGatherMmaVariants = 2 * std::size(kGatherFormats);
constexpr int kGatherMmaRows = 16, kGatherMmaKeys = 32;
constexpr int kGatherTeamWarps = 8, kGatherTeamThreads = 256, kMostGatherTeams = 2;
constexpr int kGatherMmaHeaderBytes = 512, kGatherExchangeBytes = 13824;
constexpr int kGatherInboxBytes = 33 << 10;

// An odd count of sectors, whose halves every other four rows swap, so that ldmatrix meets no bank
// twice. A sector that is not copied to one place is fetched twice.
FK_HD constexpr int gather_pitch(Type format) {
  return round_up(tail_offset(format) + tail_bytes(format), 32) | 32;
}
FK_HD constexpr int gather_stage_bytes(Type format) {
  return kGatherMmaKeys * (gather_pitch(format) + 4);  // and then each key's bias
}
FK_HD constexpr int gather_stages(Type format) { return is_float(format) ? 2 : 3; }
FK_HD constexpr int gather_team_bytes(Type format) {
  return gather_stages(format) * gather_stage_bytes(format) + kGatherExchangeBytes;
}

// On wgmma, q is bf16. Its sums are not parked, and so a query may have only this many keys: see
// longest_sum. They lose less than its accuracy allows.
constexpr int kMostGatherWgmmaKeys = 3 << 19;
constexpr int kGatherWgmmaRows = 64;

// Over a bf16 cache, a variant is whether it has rope channels.
constexpr int kGatherBf16Keys = 48, kGatherBf16Stages = 4, kGatherBf16Threads = 384;
constexpr int kGatherBf16HeaderBytes = 3072 + 2 * kGatherWgmmaRows * kRopeDim;
constexpr int kGatherBf16StageBytes = 2 * kGatherBf16Keys * (kLatentDim + kRopeDim);

struct GatherFp8Variant {
  Type format;
  bool has_rope;
};
constexpr GatherFp8Variant kGatherFp8Variants[] = {
    {Type::kE4m3, true}, {Type::kE4m3, false}, {Type::kDsMla, true}, {Type::kDsV4, false}};
constexpr int kGatherFp8Keys = 64, kGatherFp8Stages = 3, kGatherFp8Threads = 512;
constexpr int kGatherFp8HeaderBytes = 12 << 10;

FK_HD constexpr int fp8_query_bytes(Type format) {
  return 2 * kGatherWgmmaRows * (format == Type::kDsV4 ? kLatentDim : kLatentDim + kRopeDim);
}
FK_HD constexpr int fp8_weight_bytes(Type format) {
  return (format == Type::kDsV4 ? 4 : 2) * 2 * kGatherFp8Keys * kGatherWgmmaRows;
}
// An odd count of 16 bytes, so that ldmatrix meets no bank twice.
FK_HD constexpr int fp8_pitch(Type format) { return format == Type::kDsMla ? 656 : 592; }
constexpr int fp8_shared_bytes(Type format) {
  return kGatherFp8HeaderBytes + fp8_query_bytes(format) + fp8_weight_bytes(format) +
         kGatherFp8Stages * kGatherFp8Keys * fp8_pitch(format);
}

}  // namespace fatattn
