#include "routing.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <string_view>

#include "ggml-impl.h"
#include "node.h"

namespace fatattn_ggml {
namespace {

constexpr int64_t kMostFastChannels = 256;
// From these sizes, ggml gathers the visible keys if they are at most half of all.
constexpr int64_t kFewestGatheredKeys = 4096, kFewestGatheredChannels = 256;

enum class Mode { kOff, kOn, kAll };

Mode read_mode() {
  const char* typed = std::getenv("FATATTN_GGML");
  std::string word;
  for (const char* c = typed; c && *c; ++c) {
    if (!std::strchr(" \t\r\n\"'", *c)) word += char(std::tolower(static_cast<unsigned char>(*c)));
  }
  using Words = std::set<std::string>;
  if (Words{"", "1", "on", "true", "yes"}.count(word)) return Mode::kOn;
  if (Words{"0", "off", "false", "no"}.count(word)) return Mode::kOff;
  if (word == "all") return Mode::kAll;
  GGML_ABORT("the environment variable FATATTN_GGML is '%s'; it must be 1, 0 or all", typed);
}

fatattn_attention_args on(const fatattn_call& call, fatattn_attention_args args) {
  static const fatattn_options options = [] {
    fatattn_options own{};
    own.struct_size = sizeof own;
    own.validate = FATATTN_OFF;  // it would refuse the padding of row lists, and break a capture
    return own;
  }();
  args.call = call;
  args.call.options = &options;
  return args;
}

// Why ggml's kernel is likely to be the faster, or null.
const char* slowness(const ggml_tensor& node, const fatattn_plan& plan) {
  const ggml_tensor &k = *node.src[kK], &v = *node.src[kV];
  if (plan.fallback) return plan.fallback;
  if (plan.tier < FATATTN_TIER_MMA) return "fatattn would not use tensor cores";
  const int64_t channels = std::max(k.ne[0], v.ne[0]);
  const bool is_mla = std::string_view(plan.kernel).substr(0, 3) == "mla";
  if (channels > kMostFastChannels && plan.tier != FATATTN_TIER_WGMMA && !is_mla)
    return "its head size is over 256, and neither the wgmma tier nor an MLA kernel takes it";
  const int64_t visible = node.op_params[kMostVisibleKeys];
  if (visible > 0 && k.ne[0] >= kFewestGatheredChannels &&
      k.ne[1] >= std::max(kFewestGatheredKeys, 2 * visible))
    return "its mask is sparse";
  return nullptr;
}

}  // namespace

Route route(const ggml_tensor& node, const fatattn_call& call, bool ggml_has_kernel) {
  static const Mode mode = read_mode();
  const auto decline = [&](const char* reason) {
    const std::string fate = ggml_has_kernel ? "an attention node goes to ggml's kernel: "
                                             : "an attention node has no kernel on this GPU: ";
    return Route{false, 0, GGML_LOG_LEVEL_WARN, fate + reason};
  };
  if (mode == Mode::kOff) return decline("FATATTN_GGML is off");
  if (const char* reason = refusal(node)) return decline(reason);

  const fatattn_attention_args args = on(call, unplaced_arguments(node));
  fatattn_plan plan{};
  plan.struct_size = sizeof plan;
  if (fatattn_attention_query(&args, &plan) != FATATTN_OK) return decline(fatattn_last_error());

  const std::string runs = std::string("attention runs on ") + plan.kernel;
  const char* reason = slowness(node, plan);
  if (!reason) return {true, plan.workspace_bytes, GGML_LOG_LEVEL_INFO, runs};
  if (ggml_has_kernel && mode != Mode::kAll) return decline(reason);
  return {true, plan.workspace_bytes, GGML_LOG_LEVEL_WARN, runs + ", slowly: " + reason};
}

void log_once(const Route& route) {
  static std::mutex mutex;
  static std::set<std::string> logged;
  if (const std::lock_guard lock(mutex); !logged.insert(route.message).second) return;
  ggml_log_internal(route.level, "fatattn: %s\n", route.message.c_str());
}

void run(const ggml_tensor& node, const fatattn_call& call) {
  const fatattn_attention_args args = on(call, arguments(node));
  if (fatattn_attention(&args) != FATATTN_OK) GGML_ABORT("fatattn: %s", fatattn_last_error());
}

}  // namespace fatattn_ggml
