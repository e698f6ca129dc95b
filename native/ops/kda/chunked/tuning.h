// The settings of the chunked kernels, by architecture.
#pragma once

#include "common/namespace.h"
#include "fatkernels/runtime/target.h"

namespace fatattn {

// One way to divide a block of the chunked delta rule.
struct ChunkTeam {
  int layout;           // in kChunkLayouts
  int recurring_warps;  // the others prepare
  int nanoseconds;      // for 16 tokens
};

struct KdaTuning {
  ChunkTeam teams[6];
  ChunkTeam wgmma_teams[2];
  int block_nanoseconds;    // to fill the pipeline, and to read and write a state
  int compose_nanoseconds;  // per segment
  int survey_nanoseconds;   // with the launches that it leaves nothing to do
  int min_segment_chunks;
};

constexpr KdaTuning kChunks{
    .teams =
        {
            {.layout = 0, .recurring_warps = 4, .nanoseconds = 1030},
            {.layout = 0, .recurring_warps = 2, .nanoseconds = 880},
            {.layout = 1, .recurring_warps = 2, .nanoseconds = 680},
            {.layout = 2, .recurring_warps = 4, .nanoseconds = 620},
            {.layout = 2, .recurring_warps = 2, .nanoseconds = 570},
            {.layout = 3, .recurring_warps = 4, .nanoseconds = 2150},
        },
    .wgmma_teams =
        {
            {.layout = 1, .recurring_warps = 8, .nanoseconds = 730},
            {.layout = 1, .recurring_warps = 4, .nanoseconds = 460},
        },
    .block_nanoseconds = 5000,
    .compose_nanoseconds = 1500,
    .survey_nanoseconds = 8000,
    .min_segment_chunks = 8,
};

constexpr TuningRow<KdaTuning> kKdaTuning[] = {
    {.sm = 90, .values = kChunks},
};

}  // namespace fatattn
