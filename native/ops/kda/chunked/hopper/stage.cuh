// What the warps of Hopper's kernel for a gate per head share: a pipeline of 32-token chunks.
//
// Such a gate scales whole products, so q, k and v serve as TMA brings them. With c the running
// sum of log-decays, f = 1 / |k|, s = scale / |q|, and D(i, j) = e^(c_i - c_j):
//   L = strictly lower D * K K^T       T = (I + diag(beta f^2) L)^-1 diag(beta f)
//   A = lower diag(s) D * Q K^T        U = T (V - diag(f e^c) K S^T)
//   O = diag(s e^c) Q S^T + A U        S = e^c_last S + U^T diag(e^(c_last - c)) K
#pragma once

#include "fatkernels/ptx/tma.cuh"
#include "fatkernels/ptx/wgmma.cuh"
#include "ops/kda/chunked/chunk.cuh"

namespace fatattn::kernels::kda::hopper {

constexpr int kDim = 128, kTokens = kLongChunkTokens, kStages = kLongChunkStages;

using Tile = SharedTile<kTokens>;

// A slab is 64 channels of bf16, or a row of a matrix in tf32.
struct Stage {
  using Slab = char[Tile::kSlabBytes];

  Slab keys[2], queries[2], values[2];
  Slab updating, attending;  // T and A; among eight columns, the even ones come first
};

// A lane of a recurring warp finds its tokens, 8i + 2t and the next, at 8t + 2i.
struct Factors {
  alignas(16) float recalling[kTokens], reading[kTokens], writing[kTokens];
  float decay;
  int has_parallel_keys;

  static FK_DEVICE int place(int token) { return token / 2 % 4 * 8 + token / 8 * 2 + token % 2; }
};

struct Shared {
  Stage stages[kStages];
  Factors factors[kStages];
  Barrier landed[kStages];
  Pipeline<kStages> prepared;
  Work work;  // in registers, it would not leave enough for the rest
};

static_assert(sizeof(Stage) == kLongChunkStageBytes &&
              sizeof(Shared) <= kStages * sizeof(Stage) + kLongChunkHeaderBytes);

FK_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_at(0)); }

}  // namespace fatattn::kernels::kda::hopper
