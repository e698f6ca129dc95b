// How a chunked kernel fills the GPU. Blocks that share a head's rows each prepare all of its
// chunks; segments take about 2.6 times the work by their maps, and little more by their tails.
#pragma once

#include <optional>
#include <span>

#include "ops/kda/chunked/tuning.h"
#include "ops/kda/workspace.h"

namespace fatattn {

inline int block_rows(const ChunkTeam& team) {
  return team.recurring_warps * kChunkLayouts[team.layout].warp_rows;
}

inline int blocks_for(int rows, const ChunkTeam& team) { return ceil_div(rows, block_rows(team)); }

struct Division {
  const ChunkTeam* team = nullptr;
  int64_t segment_tokens = 0;
  double nanoseconds = 0;
  int longest_tail = 0;  // zero if segments are joined by their maps
};

class Divider {
 public:
  // Segments are whole chunks of `chunk_tokens`.
  Divider(const KdaProblem& problem, const TunedTarget& target, const Overrides& overrides,
          std::span<const ChunkTeam> teams, int chunk_tokens);

  // Right at any decay.
  Division exact() const;

  // For heads that all forget, if that is enough quicker than `otherwise` to be worth a survey.
  std::optional<Division> by_tails(const Division& otherwise) const;

 private:
  int64_t segment_length(int64_t tokens, int count) const;
  bool is_allowed(int64_t segment_tokens, double most_records) const;
  double waves(int64_t blocks_per_head) const;
  double block_nanoseconds(const ChunkTeam& team, int64_t tokens) const;
  double exact_nanoseconds(const ChunkTeam& team, int64_t segment_tokens) const;
  void consider(Division& best, int64_t segment_tokens) const;

  const KdaProblem& problem_;
  const TunedTarget& target_;
  const Overrides overrides_;
  const KdaTuning& tuning_;
  const std::span<const ChunkTeam> teams_;
  const int chunk_tokens_, dim_;
  const int64_t longest_, sequences_;  // as if all were that long
};

}  // namespace fatattn
