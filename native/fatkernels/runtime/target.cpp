#include "fatkernels/runtime/target.h"

#include "fatkernels/runtime/error.h"

namespace fatattn {

Target::Target(const Build& kernels, const Device& card, const Options& wishes,
               const TunedGpu* measured)
    : build(kernels),
      device(card),
      options(wishes),
      sm(wishes.as_arch ? wishes.as_arch : card.sm),
      shared_bytes_per_block(card.shared_bytes_per_block),
      shared_bytes_per_multiprocessor(card.shared_bytes_per_multiprocessor),
      tuning(tuning_for(sm, card.name)),
      tuned(measured) {
  if (!loadable_image(build.targets(), card)) {
    fail(FATATTN_ERROR_NO_KERNEL, "this build of fatattn has no code for ", card.name, " (sm_",
         card.sm, card.runs_only_ptx ? ", with CUDA_FORCE_PTX_JIT set" : "", "). It was built for ",
         build.targets().empty() ? "the CPU alone" : names_of(build.targets()),
         ". Rebuild it with CUDA_ARCHS=", card.sm,
         card.sm == 110 ? " and CUDA 13, which is the first to know this GPU." : ".");
  }
  if (sm > card.sm) {
    bad_value("as_arch is sm_", sm, ", which is newer than ", card.name, " (sm_", card.sm,
              "); it can only name a lesser card");
  }
  if (sm < card.sm) {
    const Device lesser = typical_device(sm);
    shared_bytes_per_block = fk::min(shared_bytes_per_block, lesser.shared_bytes_per_block);
    shared_bytes_per_multiprocessor =
        fk::min(shared_bytes_per_multiprocessor, lesser.shared_bytes_per_multiprocessor);
  }
}

const char* Target::refusal(Group group, Tier tier, const char* of_problem) const {
  if (!allows(tier)) return "another tier is forced";
  if (!has_tier(sm, tier)) return "this GPU lacks its instructions";
  if (of_problem) return of_problem;
  if (!image(group)) {
    return "this build has no code for it on this GPU; rebuild with the GPU in CUDA_ARCHS and "
           "its family in FATATTN_KERNELS";
  }
  if (!build[group].is_verified && !options.allow_unverified) {
    return "it has never been run on any GPU; set allow_unverified to try it";
  }
  return nullptr;
}

void Target::fail_without_kernel(const char* operation, const std::string& reasons) const {
  const Tier tier = options.tier;
  fail(FATATTN_ERROR_NO_KERNEL, "no ", operation, " kernel",
       tier == Tier::kAny ? "" : concat(" of the forced tier '", name_of(tier), "'"),
       " takes this call on sm_", sm, ".",
       reasons.empty() ? " It has no kernel on that tier." : reasons);
}

void Target::check_strict(const char* operation, const char* fallback) const {
  if (!fallback || !options.strict) return;
  fail(FATATTN_ERROR_NO_KERNEL, "strict is on, and ", operation,
       " would fall back to the simt tier. The tensor-core kernel was refused: ", fallback, ".");
}

}  // namespace fatattn
