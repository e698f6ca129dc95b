// The run-time parameters of the kernels, a row per architecture.
#pragma once

#include <string>

namespace fatattn {

// A wish: shared memory and registers may cut it.
struct Occupancy {
  int blocks;  // per multiprocessor
  int warps;   // per block
};

// How one kind of cache is streamed.
struct StreamTuning {
  // One block per multiprocessor leaves fewer parts to join; two hide each other's turnovers.
  // A short call leaves room for the next one's blocks, which can then plan in good time.
  Occupancy short_call, few_requests, many_requests;
  int one_round_warps;           // the most, where that gives every tile its own warp
  int short_kilobytes;           // per multiprocessor, up to which a call is short
  int prefetch_kilobytes;        // per block, while the previous kernel finishes
  int short_prefetch_kilobytes;  // the same, in a short call
  int min_part_kilobytes;        // of cache; a smaller part costs more to join than it saves
  int many_parts_kilobytes;      // the same, for a request in more than 16 parts
  int segment_kilobytes;         // what a block could have read while it turns to another request
  int stagger_cycles;            // from the first share's start to the last one's
};

struct DecodeTuning {
  StreamTuning plain;   // 16-bit and fp8 caches, where latency must be covered
  StreamTuning light;   // the same, with tiles of up to 4 KB
  StreamTuning packed;  // blocks and the simt tier, where arithmetic needs more warps
  StreamTuning heavy;   // q8_0 of several heads in tiles over 4 KB, which memory holds back first
};

// Costs are given as the keys that a block could have gone through instead.
struct PrefillTuning {
  int crossover_rows;            // query tokens x group, up to which decode is quicker
  int converted_crossover_rows;  // the same, for inputs that prefill must convert
  int mma_warps[8];              // by variant; a wish that shared memory may cut
  int cached_megabytes;          // of keys and values, for the blocks that run together
  int item_keys;                 // to start and finish an item
  int combine_keys;
  int min_part_keys;
};

struct MlaTuning {
  int pipeline_keys;  // on mma.sync; with more, the first tile only comes later
  int mma_rows;       // up to which mma.sync is quicker than wgmma
  int min_part_keys;  // for up to 32 rows
  int segment_keys;   // that a block could have read while it turns to another request
  int most_splits;    // of one request; just past a power of two, joining them costs double
  int prefetch_keys;  // before the first loads; more would hold those up
};

// One way to divide a block of the chunked delta rule.
struct ChunkTeam {
  int layout;           // in kChunkLayouts
  int recurring_warps;  // the others prepare
  int nanoseconds;      // per chunk; only the ratios matter
};

struct KdaTuning {
  ChunkTeam teams[5];
  int block_nanoseconds;    // to fill the pipeline, and to read and write a state
  int compose_nanoseconds;  // per segment
  int min_segment_chunks;
};

struct Tuning {
  int sm;
  const char* origin;  // "measured on <card>" or "inherited from <row>"
  DecodeTuning decode;
  PrefillTuning prefill;
  MlaTuning mla;
  KdaTuning kda;
  const char* card = "";  // a part of the name of the cards that it is for
};

// The card's own row, or its architecture's, or else that of the nearest older one.
const Tuning& tuning_for(int sm, const std::string& card);

}  // namespace fatattn
