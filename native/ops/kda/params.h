// What the host tells the delta-rule kernels beyond the problem, and the variants that exist.
#pragma once

#include "ops/kda/problem.h"

namespace fatattn {

// ---- Token by token ----
// Variant i takes keys of up to 64 << i channels; the step kernels follow.

constexpr int kKdaSimtDims = 3;
constexpr int kKdaSimtThreads = 128;

// The state rows of a block: every thread holds 16 channels of two.
FK_HD constexpr int kda_simt_rows(int dim) { return kKdaSimtThreads * 32 / dim; }

// A step kernel's number is the sum of these.
enum StepVariant { kWideStep = 1, kBf16Step = 2, kScalarStep = 4, kStepVariants = 8 };
constexpr int kStepBlocks = 4;  // on a multiprocessor

// Of a warp.
FK_HD constexpr int kda_step_rows(int dim) {
  return kda_simt_rows(dim) * kWarpSize / kKdaSimtThreads;
}

struct StepParams {
  KdaProblem problem;
  Divisor row_blocks, heads, group;
  uint32_t early_blocks;  // that may start under the kernel before
};

// ---- In chunks ----

constexpr int kChunkTokens = 16;
constexpr int kMostChunkStages = 12;

// Down to this log-decay per token, a chunk's whole decay stays inside fp32's exponent range.
constexpr float kLowestBoundedGate = -5.25f;

struct ChunkLayout {
  int dim;        // key channels are padded up to this
  int warp_rows;  // of the state, in each recurring warp
};

constexpr ChunkLayout kChunkLayouts[] = {{128, 32}, {128, 16}, {64, 32}};
constexpr int kMostChunkWarps = 8;  // each may take 255 registers

// A chunk kernel is 4 * layout + 2 * is_bf16 + is_bounded. Two that compose segments follow.
constexpr int kChunkVariants = 12;
constexpr int compose_variant(int dim) { return kChunkVariants + dim / 128; }
constexpr int kComposeRows = 16, kSurveyThreads = 512;

// Shared memory is a header and a pipeline of stages. Each is a fixed part and some further tiles.
constexpr int kChunkHeaderBytes = 768;
constexpr int kChunkTileBytes = 2048;
FK_HD constexpr int chunk_stage_bytes(int dim) { return 100 * dim + 1792; }

// A gate for each head decays the updates instead of the keys, so bf16 keys are never rounded.
FK_HD constexpr bool writes_exact_keys(bool has_scalar_gate, bool is_bf16) {
  return has_scalar_gate && is_bf16;
}

// A sequence longer than `segment_tokens` is cut into segments of that length. A segment is an
// affine map of the state, S -> S M + B. One launch finds M and B, by running from the identity
// and from zero; one composes them; and the last runs every segment from its true start.
// Before those, a survey may find where a head forgets: M is then zero, and B needs only the last
// tokens.
//
// With the sequences laid end to end, a segment that is not its sequence's last and starts at token
// t owns record t / segment_tokens. For each head, a record holds B, which composing turns into the
// state at the segment's end, and then M, or for a first segment a copy of the initial state. A
// last row starts with what the survey found.
struct Segments {
  int32_t segment_tokens;
  int32_t records;  // zero if nothing is cut
  int32_t dim;      // the floats in a row
  int32_t value_rows, rows;
  bool is_surveyed;
  float* memory;

  FK_HD float* end_state(int32_t record, int head, int heads) const {
    return memory + (int64_t(record) * heads + head) * rows * dim;
  }
  FK_HD float* map(int32_t record, int head, int heads) const {
    return end_state(record, head, heads) + value_rows * dim;
  }
  // The count of last tokens that the end state depends on; zero if it depends on the start too.
  FK_HD int32_t& remembered(int32_t record, int head, int heads) const {
    return *reinterpret_cast<int32_t*>(end_state(record, head, heads) + (rows - 1) * dim);
  }
  FK_HD int32_t tail(int32_t record, int head, int heads) const {
    return is_surveyed ? remembered(record, head, heads) : 0;
  }
};

struct KdaConfig {
  Segments segments;
  int32_t recurring_warps, preparing_warps;
  int32_t stages, stage_bytes, value_tiles;
  int32_t block_rows;
  int32_t value_blocks;  // that share the state rows of a head
  int32_t map_blocks;    // more for the rows of M, in the launch that finds it; otherwise zero
};

struct KdaParams {
  KdaProblem problem;
  KdaConfig config;
};

}  // namespace fatattn
