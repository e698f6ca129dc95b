// What the host tells the delta-rule kernels beyond the problem, and the variants that exist.
#pragma once

#include "fatkernels/ptx/tensor_map.h"
#include "ops/kda/problem.h"
#include "ops/kda/step_rows.h"

namespace fatattn {

// ---- Token by token ----
// Variant i takes keys of up to 64 << i channels; the step kernels follow.

constexpr int kKdaSimtDims = 3;
constexpr int kKdaSimtThreads = 128;

// The state rows of a block: every thread holds 16 channels of two.
FK_HD constexpr int kda_simt_rows(int dim) { return kKdaSimtThreads * 32 / dim; }

// A step kernel's number is the sum of these.
enum StepVariant { kWideStep = 1, kBf16Step = 2, kDraftsStep = 4, kStepVariants = 8 };
constexpr int kStepDrafts = 4;     // whose loads fly together
constexpr int kStepRows = 32;      // of a block, which has a thread for each channel
constexpr int kStepThreads = 768;  // on a multiprocessor

struct StepParams {
  Divisor row_blocks, heads, group;
  int32_t lead;  // in sequences, of the states that are asked into L2
  int32_t dim, value_dim, likely_tokens;
  DeltaRule rule;
  Sequences sequences;
  StepRows initial_state, q, k, g, v, beta, dt_bias, a_log, final_state, out;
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

constexpr ChunkLayout kChunkLayouts[] = {{128, 32}, {128, 16}, {64, 32}, {256, 16}};
constexpr int kMostChunkWarps = 8;     // each may take 255 registers
constexpr int kGateBiasThreads = 128;  // fetch it, in turns if keys are longer
constexpr int kMostCutDim = 128;       // of the keys, where time is cut or gates count as bounded

struct ChunkVariant {
  int layout;
  bool is_bf16, is_bounded;

  constexpr int index() const { return 4 * layout + 2 * is_bounded + is_bf16; }
  static constexpr ChunkVariant of(int index) {
    return {index / 4, bool(index & 1), bool(index & 2)};
  }
};

// Two kernels that compose segments follow.
constexpr int kChunkVariants = 14;
constexpr int compose_variant(int dim) { return kChunkVariants + dim / 128; }
constexpr int kComposeRows = 16, kSurveyThreads = 512;

// Shared memory is a header and a pipeline of stages. Each is a fixed part and some further tiles.
constexpr int kChunkHeaderBytes = 1280;
constexpr int kChunkTileBytes = 2048;
FK_HD constexpr int chunk_stage_bytes(int dim) { return 100 * dim + 1792; }

// A gate for each head decays the updates instead of the keys, so bf16 keys are never rounded.
FK_HD constexpr bool writes_exact_keys(bool has_scalar_gate, bool is_bf16) {
  return has_scalar_gate && is_bf16;
}

// A sequence longer than `segment_tokens` is cut into segments of that length. A segment is an
// affine map of the state, S -> S M + B. One launch finds M and B, by running from the identity
// and from zero; one composes them; and the last runs every segment from its true start.
//
// With the sequences laid end to end, a segment that is not its sequence's last and starts at token
// t owns record t / segment_tokens. For each head, a record holds B, which composing turns into the
// state at the segment's end, and then M, or for a first segment a copy of the initial state.
struct Segments {
  int32_t segment_tokens;
  int32_t records;  // zero if nothing is cut
  int32_t dim;      // the floats in a row
  int32_t value_rows, rows;
  float* memory;

  FK_HD float* end_state(int32_t record, int head, int heads) const {
    return memory + (int64_t(record) * heads + head) * rows * dim;
  }
  FK_HD float* map(int32_t record, int head, int heads) const {
    return end_state(record, head, heads) + value_rows * dim;
  }
};

// If every head has forgotten all but a few tokens at every cut, no map is needed: each segment
// starts that much earlier, from zero. A survey finds those tails. The launches of both courses
// follow it, and those of one do nothing.
struct Tails {
  Segments segments;  // their records hold only a copy of the initial state
  int32_t count;      // for each record and head; zero without a survey
  int32_t longest;    // that still pays
  int32_t* tokens;    // zero where the head remembers more
};

struct KdaConfig {
  Segments segments;
  Tails tails;
  bool serves_maps, serves_tails;  // the courses that this launch is part of
  int32_t recurring_warps, preparing_warps;
  int32_t stages, stage_bytes, value_tiles;
  int32_t block_rows;
  int32_t value_blocks;  // that share the state rows of a head
  int32_t map_blocks;    // more for the rows of M, in the launch that finds it; otherwise zero
};

struct KdaParams {
  KdaProblem problem;
  KdaConfig config;

  // A last segment might then overwrite the initial state before the first has read it.
  FK_HD bool is_in_place() const {
    return problem.initial_state && problem.initial_state.data == problem.final_state.data;
  }
};

// ---- In longer chunks, for a gate per head on Hopper ----

constexpr int kLongChunkTokens = 32, kLongChunkStages = 7, kLongChunkStageBytes = 32 << 10;
constexpr int kLongChunkHeaderBytes = 3 << 10;
constexpr int kMostLongChunkWarps = 12;  // each may take 168 registers

struct KdaTmaParams {
  TensorMap queries, keys, values;
  KdaParams common;
};

}  // namespace fatattn
