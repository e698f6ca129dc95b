// Fills a team's stages. Each warp copies four keys.
#pragma once

#include "common/lookahead.cuh"
#include "ops/gather/attend/parts.cuh"
#include "ops/gather/attend/raw_tile.cuh"

namespace fatattn::kernels::gather {

// After a stage's keys, each has a bias: zero, or -inf if it is skipped.
template <Type kFormat>
constexpr int kBiases = kGatherMmaKeys * gather_pitch(kFormat);

template <Type kFormat>
class TileLoader {
 public:
  // The team's tiles start `step` keys apart.
  FK_DEVICE TileLoader(const GatherParams& params, const GatherPart& part, char* stages,
                       int first_key, int step)
      : params_(params),
        part_(part),
        first_key_(first_key),
        step_(step),
        place_(held(shared_address(stages) + Tile::offset(own_key(), own_byte()))) {
    rows_.start(keys());
  }

  // Tiles come in order. Past the last, it commits an empty group.
  FK_DEVICE void load_next(bool exists) {
    if (exists) copy();
    commit_copies();
    ++tile_;
    const bool wraps = ++stage_ == gather_stages(kFormat);
    place_ += (wraps ? 1 - stage_ : 1) * gather_stage_bytes(kFormat);
    if (wraps) stage_ = 0;
  }

 private:
  using Tile = RawTile<kFormat>;

  static FK_DEVICE int own_key() { return threadIdx.x % kGatherTeamThreads / 8; }
  static FK_DEVICE int own_byte() { return threadIdx.x % 8 * 16; }

  FK_DEVICE auto keys() const {
    return keys_of(params_.problem, part_, [this](const GatherPart&, int tile) {
      return first_key_ + tile * step_ + own_key();
    });
  }

  FK_DEVICE void copy() {
    rows_.prepare(tile_, keys());
    char* const head = rows_.head(tile_, threadIdx.x / 8);
    Tile::copy(place_, head, kFormat == Type::kDsMla ? nullptr : rows_.tail(tile_, threadIdx.x / 8),
               params_.problem.pool().channels > kLatentDim,
               params_.config.reads_once ? evict_first() : evict_normally());
    const uint32_t bias = place_ + kBiases<kFormat> + 4 * own_key() - Tile::offset(own_key(), 0);
    if (own_byte() == 0)
      *static_cast<float*>(__cvta_shared_to_generic(bias)) = head ? 0 : -kInfinity;
  }

  const GatherParams& params_;
  const GatherPart& part_;
  const int first_key_, step_;
  uint32_t place_;  // this lane's, in shared memory; opaque, for gather_if
  int tile_ = 0, stage_ = 0;
  Lookahead<8> rows_;
};

}  // namespace fatattn::kernels::gather
