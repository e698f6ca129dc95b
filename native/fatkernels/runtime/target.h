// What the selection of any operation starts from.
#pragma once

#include "fatkernels/ptx/portable.h"
#include "fatkernels/runtime/registry.h"
#include "fatkernels/runtime/tier.h"

namespace fk {

constexpr int kReservedSharedBytes = 1024;  // per block, by the driver, from sm_80

// What the caller asks of selection.
struct Policy {
  Tier tier = Tier::kAny;
  int as_arch = 0;  // zero: the card as it is
  bool strict = false;
  bool allow_unverified = false;
};

// A row of a table of settings. It serves its architecture and later ones, up to the next row.
template <class Values>
struct TuningRow {
  int sm;
  const char* card = nullptr;  // a part of the name of the only cards that it is for
  Values values;
};

// Rows go from old to new. The first also serves all that is older.
template <class Values, size_t kCount>
const Values& row_for(const TuningRow<Values> (&rows)[kCount], int sm, const std::string& card) {
  const TuningRow<Values>* found = rows;
  for (const TuningRow<Values>& row : rows) {
    if (row.sm <= sm && (!row.card || card.find(row.card) != card.npos)) found = &row;
  }
  return found->values;
}

// The GPU as selection sees it: the card's images, under the limits that `as_arch` sets.
struct Target {
  const Build& build;
  const Device& device;
  Policy policy;
  int sm;
  int shared_bytes_per_block, shared_bytes_per_multiprocessor;

  // Throws if the build has no code for the card, or `as_arch` is not a lesser one.
  Target(const Build& kernels, const Device& card, const Policy& asked = {});

  const Image* image(Group group) const { return loadable_image(build[group].images, device); }

  template <class Rows>
  const auto& tuning(const Rows& rows) const {
    return row_for(rows, sm, device.name);
  }

  // That each of so many blocks may have, for all to be on one multiprocessor together.
  int shared_bytes_each(int blocks) const {
    return fk::min(shared_bytes_per_block, shared_bytes_per_multiprocessor / blocks -
                                               (sm >= 80 ? kReservedSharedBytes : 0));
  }

  bool allows(Tier tier) const { return policy.tier == Tier::kAny || policy.tier == tier; }
};

}  // namespace fk
