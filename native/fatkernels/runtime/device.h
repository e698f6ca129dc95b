// What selection needs to know about a GPU. It is plain data, so any card can be described.
#pragma once

#include <string>

namespace fk {

struct Device {
  std::string name;
  int sm;  // 86 for compute capability 8.6
  int multiprocessors;
  int shared_bytes_per_block;  // with the opt-in
  int shared_bytes_per_multiprocessor;
  bool runs_only_ptx;       // CUDA_FORCE_PTX_JIT makes the driver ignore machine code
  bool is_typical = false;  // of an architecture, and no real card
  int driver = 0;           // as 13020 for CUDA 13.2; zero if it is not known
};

// A typical card of an architecture. An unknown one gets the least that a recent card has.
Device typical_device(int sm);

bool is_plausible_sm(int sm);

}  // namespace fk
