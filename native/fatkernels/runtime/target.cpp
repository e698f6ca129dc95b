#include "fatkernels/runtime/target.h"

#include "fatkernels/runtime/error.h"

namespace fk {

Target::Target(const Build& kernels, const Device& card, const Policy& asked)
    : build(kernels),
      device(card),
      policy(asked),
      sm(asked.as_arch ? asked.as_arch : card.sm),
      shared_bytes_per_block(card.shared_bytes_per_block),
      shared_bytes_per_multiprocessor(card.shared_bytes_per_multiprocessor) {
  if (!loadable_image(build.targets, card)) {
    fail(Status::kNoKernel, "this build of " FK_LIBRARY " has no code for ", card.name, " (sm_",
         card.sm, card.runs_only_ptx ? ", with CUDA_FORCE_PTX_JIT set" : "", "). It was built for ",
         build.targets.empty() ? "the CPU alone" : names_of(build.targets),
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

}  // namespace fk
