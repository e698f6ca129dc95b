// A ggml back end that runs the adapter's mapping on fatattn's CPU tier, for test-backend-ops.
// MOST_PRODUCTS leaves out nodes that take more multiplications. With AS_SM, it claims to support
// the nodes that fatattn would take from ggml on such a card.
#include <algorithm>
#include <cstdlib>
#include <limits>
#include <vector>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include "node.h"
#include "routing.h"

namespace {

using namespace fatattn_ggml;

constexpr fatattn_call kOnCpu{FATATTN_DEVICE_CPU, 0, nullptr, nullptr, 0, nullptr};

bool supports(ggml_backend_dev_t, const ggml_tensor* node) {
  if (node->op != GGML_OP_FLASH_ATTN_EXT) return ggml_op_is_empty(node->op);
  if (const char* sm = std::getenv("AS_SM")) {
    const fatattn_call card{FATATTN_DEVICE_CUDA_MODEL, std::atoi(sm), nullptr, nullptr, 0, nullptr};
    return route(*node, card, true).is_ours;
  }
  const int64_t keys = node->src[kKvRows] ? node->src[kKvRows]->ne[0] : node->src[kK]->ne[1];
  const char* most = std::getenv("MOST_PRODUCTS");
  if (most && keys * (ggml_nelements(node) + ggml_nelements(node->src[kQ])) > std::atof(most))
    return false;
  return route(*node, kOnCpu, false).is_ours;
}

void attend(ggml_tensor node) {
  std::fill_n(static_cast<float*>(node.data), ggml_nelements(&node),
              std::numeric_limits<float>::quiet_NaN());
  if (!node.src[kKvRows]) return run(node, kOnCpu);
  // The CPU tier refuses the padding that a GPU clamps.
  ggml_tensor list = *node.src[kKvRows];
  const auto* given = static_cast<const int32_t*>(list.data);
  std::vector<int32_t> rows(given, given + ggml_nelements(&list));
  std::replace(rows.begin(), rows.end(), -1, 0);
  list.data = rows.data();
  node.src[kKvRows] = &list;
  run(node, kOnCpu);
}

ggml_status compute(ggml_backend_t, ggml_cgraph* graph) {
  for (int index = 0; index < graph->n_nodes; ++index) {
    if (graph->nodes[index]->op == GGML_OP_FLASH_ATTN_EXT) attend(*graph->nodes[index]);
  }
  return GGML_STATUS_SUCCESS;
}

constexpr auto kName = [](auto) { return "FATATTN"; };

ggml_backend_t new_backend(ggml_backend_dev_t device, const char*) {
  static ggml_guid guid = "fatattn";
  ggml_backend_i functions{};
  functions.get_name = kName;
  functions.free = [](ggml_backend_t backend) { delete backend; };
  functions.graph_compute = compute;
  return new ggml_backend{&guid, functions, device, nullptr};
}

}  // namespace

extern "C" ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg registry{GGML_BACKEND_API_VERSION, {}, nullptr};
  // Its memory is the host's.
  static ggml_backend_device device = *ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  device.reg = &registry;
  device.iface.get_name = kName;
  device.iface.get_type = [](auto) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
  device.iface.supports_op = supports;
  device.iface.init_backend = new_backend;
  registry.iface.get_name = kName;
  registry.iface.get_device_count = [](auto) { return size_t{1}; };
  registry.iface.get_device = [](auto, size_t) { return &device; };
  return &registry;
}
