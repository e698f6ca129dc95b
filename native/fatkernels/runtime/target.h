// What the selection of any operation starts from, and what it ends in.
#pragma once

#include "dispatch/tuning.h"
#include "fatkernels/ptx/portable.h"
#include "fatkernels/runtime/registry.h"
#include "tuning/options.h"
#include "tuning/tuning_file.h"

namespace fatattn {

constexpr int kReservedSharedBytes = 1024;  // per block, by the driver, from sm_80

// The GPU as selection sees it: the card's images, under the limits that `as_arch` sets.
struct Target {
  const Build& build;
  const Device& device;
  const Options& options;
  int sm;
  int shared_bytes_per_block, shared_bytes_per_multiprocessor;
  const Tuning& tuning;
  const TunedGpu* tuned;  // from a tuning file; may be null

  // Throws if the build has no code for the card, or `as_arch` is not a lesser one.
  Target(const Build& kernels, const Device& card, const Options& wishes,
         const TunedGpu* measured = nullptr);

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

  const Image* image(Group group) const { return loadable_image(build[group].images, device); }

  // That each of so many blocks may have, for all to be on one multiprocessor together.
  int shared_bytes_each(int blocks) const {
    return fk::min(shared_bytes_per_block, shared_bytes_per_multiprocessor / blocks -
                                               (sm >= 80 ? kReservedSharedBytes : 0));
  }

  bool allows(Tier tier) const { return options.tier == Tier::kAny || options.tier == tier; }

  // Why a group cannot run here, as static text; null if it can. `of_problem` is the kernel's own
  // reason, if it has one.
  const char* refusal(Group group, Tier tier, const char* of_problem) const;

  // Whether the simt tier would be a fallback, for work that tensor cores can do.
  bool expects_tensor_cores() const {
    return options.tier == Tier::kAny && has_tier(sm, Tier::kMma);
  }

  // `reasons` has a sentence for each kernel of the allowed tiers.
  [[noreturn]] void fail_without_kernel(const char* operation, const std::string& reasons) const;

  // Throws if there is a fallback, and `strict` is on.
  void check_strict(const char* operation, const char* fallback) const;
};

struct Launch {
  Group group;
  int variant;
  int64_t blocks;
  int threads;
  int shared_bytes;
};

}  // namespace fatattn
