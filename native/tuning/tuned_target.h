// A GPU, with the options and the tuning file that the planners heed.
#pragma once

#include "fatkernels/runtime/explain.h"
#include "fatkernels/runtime/select.h"
#include "tuning/tuning_file.h"

namespace fatattn {

struct TunedTarget : Target {
  const Options& options;
  const TunedGpu* tuned;  // from a tuning file; may be null

  TunedTarget(const Build& kernels, const Device& card, const Options& given,
              const TunedGpu* measured = nullptr)
      : Target(kernels, card, given), options(given), tuned(measured) {
    // Programs that set it may count on every call being taken by Turing's simt tier.
    policy.strict &= sm >= 80;
  }

  // A tuning file says nothing of a lesser card or a forced tier, and its rows depend on the batch.
  bool heeds_tuned_rows() const {
    return tuned && sm == device.sm && options.tier == Tier::kAny && !options.batch_invariant;
  }

  // Null if there is none.
  template <class Problem>
  const TunedRow* tuned_row(const Problem& problem) const {
    if (!heeds_tuned_rows()) return nullptr;
    const auto found = tuned->rows.find(shape_of(problem).shape_class());
    return found == tuned->rows.end() ? nullptr : &found->second;
  }

  // An explanation: the device and the tuning, then `kernels`, then the fallback and the workspace.
  std::string explain(const TunedRow* row, const std::string& kernels, const char* fallback,
                      uint64_t workspace_bytes) const;
};

// Where the families' built-in settings for this card come from.
std::string built_in_tuning(int sm, const std::string& card);

// For operations that ignore a forced tier.
template <class Problem>
auto select_on_any_tier(const KernelList<Kernel<Problem>>& list, const Problem& problem,
                        Target target) {
  target.policy.tier = Tier::kAny;
  return select(list, problem, target);
}

}  // namespace fatattn
