// A warp's rows of the state over one segment: where they come from, and where they and the outputs
// go.
#pragma once

#include "ops/kda/chunked/state.cuh"

namespace fatattn::kernels::kda {

template <int kDim, int kRows>
class Carrier {
 public:
  FK_DEVICE Carrier(const KdaParams& params, const Work& work, int warp)
      : params_(params),
        problem_(params.problem),
        config_(params.config),
        work_(work),
        own_row_(warp * kRows + fragment_row() * State::kLaneRows),
        first_row_(work.first_row + own_row_),
        out_(work.start_of(problem_.out, work.head) + 2 * first_row_) {}

  FK_DEVICE void write_zeros() const {
    for (int first = 0; first < work_.segment.tokens; first += 4)
      write(true, first + fragment_column(), {});
  }

 protected:
  using State = StateTiles<kDim, kRows>;
  static constexpr int kTiles = State::kTiles;
  using Values = Words<4 * kTiles>;  // a lane's rows, for one token

  FK_DEVICE bool finds_maps() const { return config_.map_blocks > 0; }

  // A last segment may overwrite the initial state before the first has read it, so a sequence
  // that is cut reads it from a copy.
  FK_DEVICE void start() {
    if (work_.is_map) return state_.set_identity(first_row_);
    const bool replays = work_.replays;
    const StoredState copy = replays ? end_state_at(work_.record, config_.tails.segments)
                                     : map_at(work_.record, config_.segments.value_rows);
    StoredState from = work_.is_first ? copy : end_state_at(work_.record - 1, config_.segments);
    if (work_.is_first && (finds_maps() || work_.is_last || (replays && !params_.is_in_place()))) {
      from = StoredState::of_caller(problem_, problem_.initial_state, work_);
    } else if (!work_.is_first && (finds_maps() || replays)) {
      from.data = nullptr;
    }
    state_.load(from, first_row_);
    if (work_.is_first && finds_maps()) state_.store(copy, first_row_);
  }

  FK_DEVICE void finish() {
    if (!finds_maps() && !work_.is_last) return;
    state_.store(!finds_maps()  ? StoredState::of_caller(problem_, problem_.final_state, work_)
                 : work_.is_map ? map_at(work_.record, kDim)
                                : end_state_at(work_.record, config_.segments),
                 first_row_);
  }

  FK_DEVICE void write(bool is_wanted, int token, const Values& values) const {
    store_if(is_wanted && first_row_ < problem_.value_dim() && token < work_.segment.tokens,
             stepped(out_, token, int32_t(problem_.out.token_stride)), values);
  }

  const KdaParams& params_;
  const KdaProblem& problem_;
  const KdaConfig& config_;
  const Work& work_;
  const int own_row_, first_row_;  // this lane's first, in the block and in the head
  char* const out_;
  State state_;

 private:
  FK_DEVICE StoredState end_state_at(int record, const Segments& segments) const {
    return StoredState::in_workspace(segments.end_state(record, work_.head, problem_.heads),
                                     segments.value_rows, kDim);
  }

  FK_DEVICE StoredState map_at(int record, int rows) const {
    return StoredState::in_workspace(config_.segments.map(record, work_.head, problem_.heads), rows,
                                     kDim);
  }
};

}  // namespace fatattn::kernels::kda
