// Finds the segment that a block works on. See Segments for how sequences are cut.
#pragma once

#include "ops/kda/chunked/chunk.cuh"

namespace fatattn::kernels::kda {

// With the sequences laid end to end.
FK_DEVICE int first_token(const KdaProblem& problem, const Sequence<int32_t>& sequence) {
  return sequence.outer * int32_t(problem.max_tokens) + sequence.first;
}

FK_DEVICE int sequence_holding(const KdaProblem& problem, int token) {
  if (!problem.cu_seqlens) return token / int32_t(problem.max_tokens);
  int low = 0, high = int(problem.batch) - 1;
  while (low < high) {
    const int middle = low + (high - low + 1) / 2;
    if (uniform(problem.cu_seqlens.at(middle) <= token)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// Blocks start in order, so in a small batch the longest sequences go first. A large one balances
// in any order.
FK_DEVICE int sequence_of_rank(const KdaProblem& problem, int rank) {
  const int batch = int(problem.batch), lane = lane_id();
  if (!problem.cu_seqlens || batch > kWarpSize || rank >= batch) return rank;
  const int tokens = problem.sequence(fk::min(lane, batch - 1)).tokens;
  int ahead = 0;
  for (int other = 0; other < batch; ++other) {
    const int theirs = __shfl_sync(kAllLanes, tokens, other);
    ahead += theirs > tokens || (theirs == tokens && other < lane);
  }
  return __ffs(__ballot_sync(kAllLanes, ahead == rank)) - 1;
}

// The segments of a sequence that come before its last.
FK_DEVICE int cut_count(const Segments& segments, int tokens) {
  return segments.records ? fk::max(tokens - 1, 0) / segments.segment_tokens : 0;
}

// Items are the records, and then every sequence's last segment. False if there is nothing to do.
FK_DEVICE bool find_segment(const KdaProblem& problem, const Segments& segments, int item,
                            Work& work) {
  const int length = segments.segment_tokens;
  work.is_last = item >= segments.records;
  Sequence<int32_t> sequence =
      problem.sequence(work.is_last ? sequence_of_rank(problem, item - segments.records)
                                    : sequence_holding(problem, (item + 1) * length - 1));
  sequence.tokens = uniform(sequence.tokens);
  const int cuts = uniform(sequence.is_padding()) ? 0 : cut_count(segments, sequence.tokens);
  const int first_record = uniform(first_token(problem, sequence)) / length;
  const int index = work.is_last ? cuts : item - first_record;
  work.record = first_record + index;
  work.is_first = index == 0;
  work.segment = {sequence.outer, sequence.first + index * length,
                  work.is_last ? sequence.tokens - index * length : length, sequence.slot};
  return work.is_last || (index >= 0 && index < cuts);
}

// The survey's verdict. The whole block calls this.
FK_DEVICE bool all_forget(const KdaConfig& config) {
  if (config.tails.count == 0) return false;
  bool remembers = false;
#pragma unroll 1
  for (int first = 0; first < config.tails.count; first += blockDim.x)
    remembers |= !config.tails.tokens[fk::min<int>(first + threadIdx.x, config.tails.count - 1)];
  return !sync_and_any(remembers);
}

// Blocks are numbered by item, head and rows. The whole block calls this.
FK_DEVICE bool find_work(const KdaParams& params, Work& work) {
  const KdaConfig& config = params.config;
  work.replays = all_forget(config);
  if (!(work.replays ? config.serves_tails : config.serves_maps)) return false;
  const unsigned row_blocks = config.value_blocks + config.map_blocks, heads = params.problem.heads;
  const int row_block = blockIdx.x % row_blocks;
  work.head = blockIdx.x / row_blocks % heads;
  work.is_map = row_block >= config.value_blocks;
  work.first_row = (row_block - (work.is_map ? config.value_blocks : 0)) * config.block_rows;
  const Segments& segments = work.replays ? config.tails.segments : config.segments;
  const int item = blockIdx.x / row_blocks / heads;
  if (item >= segments.records + int(params.problem.sequences()) ||
      !find_segment(params.problem, segments, item, work))
    return false;
  const int tail = work.replays && !work.is_first
                       ? uniform(config.tails.tokens[(work.record - 1) * heads + work.head])
                       : 0;
  work.tail_chunks = tail / kChunkTokens;
  work.segment.first -= tail;
  work.segment.tokens += tail;
  return !(work.is_map && work.is_first);
}

}  // namespace fatattn::kernels::kda
