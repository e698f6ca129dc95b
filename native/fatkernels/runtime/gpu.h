// The library's only contact with CUDA. A build without CUDA has gpu_none.cpp behind this.
#pragma once

#include "fatkernels/runtime/target.h"
#include "log/probe.h"
#include "ops/attention/mla/tcgen05_params.h"
#include "ops/attention/prefill/params.h"

namespace fatattn::gpu {

// These throw an error that says what was found and what to do.
int device_count();
const Device& device(int ordinal);

// As CUDA versions, such as 13000; zero when absent.
int driver_version();
int runtime_version();

// For TMA copies of `box_tokens` rows of one head, a slab at a time, from an array of 16-bit rows.
// An axis whose stride is zero gets one entry.
TensorMap map_rows(const Rows& rows, int64_t outers, int64_t tokens, int heads, int box_tokens);

// Makes a GPU current for its own lifetime, and queues work on one of its streams.
class Stream {
 public:
  // With `may_overlap`, a kernel that supports it starts while the one before it finishes.
  Stream(int ordinal, void* stream, bool may_overlap);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  void launch(const Launch& launch, const void* params);

  // Through the group's own launcher.
  void launch(Group group, int variant, const Tcgen05Params& params);

  // Waits for the stream. Only `validate` uses this.
  void read(void* host, const void* device_memory, size_t bytes);

  int ordinal() const { return ordinal_; }
  void* handle() const { return handle_; }

  // The probe starts with the first launch, after its kernel has been loaded.
  void attach(Probe& probe) { probe_ = &probe; }

 private:
  int ordinal_;
  void* handle_;
  bool may_overlap_;
  bool has_switched_ = false;
  void* previous_context_ = nullptr;
  Probe* probe_ = nullptr;
};

}  // namespace fatattn::gpu
