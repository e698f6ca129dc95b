// The run-time parameters of the kernels, a row per architecture.
#pragma once

namespace fatattn {

// How one kind of cache is streamed. These are wishes: shared memory and registers may cut them.
struct StreamTuning {
  int blocks_per_multiprocessor;
  int warps;  // per block
  int stages;
  int min_share_kilobytes;  // of cache; a smaller share costs more to join than it saves
};

struct Tuning {
  int sm;
  const char* origin;  // "measured on <card>" or "inherited from <row>"
  int decode_max_queries;
  int request_cost;  // the set-up time of one request, in tiles
  int prefetch_kilobytes;  // per block, while the previous kernel finishes
  StreamTuning plain;   // 16-bit and 32-bit caches, where latency must be covered
  StreamTuning packed;  // fp8 and blocks, where unpacking needs more warps
};

// The architecture's own row, or else that of the nearest older one.
const Tuning& tuning_for(int sm);

}  // namespace fatattn
