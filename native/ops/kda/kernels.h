// What a kda kernel is given, and what it plans.
#pragma once

#include "ops/kda/conv.h"
#include "ops/kda/features.h"
#include "ops/kda/norm.h"
#include "ops/kda/params.h"
#include "tuning/tuned_target.h"

namespace fatattn {

struct KdaPlan : Plan {
  KdaConfig config{};
  KdaConfig for_tails{};  // of a launch after the main one, if that course has another team
};

using KdaKernel = Kernel<KdaProblem, TunedTarget, KdaPlan>;

extern const KernelList<KdaKernel> kKdaList;
extern const CpuKernel<KdaProblem> kKdaCpu;

Selection<Kernel<ConvProblem>> select_tierless(const ConvProblem& problem, const Target& target);
Selection<Kernel<NormProblem>> select_tierless(const NormProblem& problem, const Target& target);
extern const CpuKernel<ConvProblem> kConvCpu;
extern const CpuKernel<NormProblem> kNormCpu;

// A query may leave the outputs out.
inline bool has_aligned_quads(const Rows& rows) {
  const RowLayout& layout = rows.layout;
  return !rows ||
         (layout.alignment >= 4 * element_bytes(layout.format) && layout.channels % 4 == 0);
}

// A step's kernels count in 32 bits.
inline bool fits_step(const Sequences& sequences) {
  return sequences.total_tokens < 1 << 30 && sequences.slots < INT32_MAX &&
         sequences.batch * fk::max(sequences.drafts, 1) < INT32_MAX;
}

// With batch_invariant, one token must give the same bits beside a prompt as in a batch of steps.
inline bool is_step(const KdaProblem& problem, const TunedTarget& target) {
  return problem.drafts || (problem.likely_tokens <= 1 && !target.options.batch_invariant &&
                            target.allows(Tier::kSimt));
}

}  // namespace fatattn
