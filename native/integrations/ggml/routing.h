// Decides whether fatattn or ggml runs a node, and tells ggml's log. It needs no CUDA.
#pragma once

#include <fatattn/fatattn.h>

#include <string>

#include "ggml.h"

namespace fatattn_ggml {

struct Route {
  bool is_ours;
  uint64_t workspace_bytes;
  ggml_log_level level;
  std::string message;
};

// It reads no address, so the answer is the same when ggml sizes the node and when it runs it.
// That matters, because ggml's kernels keep scratch beyond the result. `call` names the device.
Route route(const ggml_tensor& node, const fatattn_call& call, bool ggml_has_kernel);

void log_once(const Route& route);

// Aborts on failure, as ggml's kernels do.
void run(const ggml_tensor& node, const fatattn_call& call);

}  // namespace fatattn_ggml
