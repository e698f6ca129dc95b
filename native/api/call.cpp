#include "api/call.h"

#include "api/options.h"
#include "log/exit_log.h"

namespace fatattn {
namespace {

void copy_text(char* target, size_t capacity, const std::string& text) {
  const size_t length = std::min(text.size(), capacity - 1);
  std::memcpy(target, text.data(), length);
  target[length] = '\0';
}

}  // namespace

Call::Call(const fatattn_call& raw, Purpose purpose)
    : raw_(raw), options_(resolve_options(raw.options)) {
  switch (raw.device_type) {
    case FATATTN_DEVICE_CPU: return;
    case FATATTN_DEVICE_CUDA: aim_at(gpu::device(raw.device_ordinal)); return;
    case FATATTN_DEVICE_CUDA_MODEL:
      if (purpose == Purpose::kRun) bad_value("FATATTN_DEVICE_CUDA_MODEL is for queries only");
      if (!is_plausible_sm(raw.device_ordinal)) {
        bad_value("call.device_ordinal is ", raw.device_ordinal,
                  "; for a model it must be an architecture such as 86");
      }
      model_ = typical_device(raw.device_ordinal);
      aim_at(model_);
      return;
    default:
      bad_value("call.device_type is ", raw.device_type,
                "; it must be FATATTN_DEVICE_CPU or FATATTN_DEVICE_CUDA");
  }
}

void Call::aim_at(const Device& card) {
  const std::string& file = options_.tuning_file;
  target_.emplace(this_build(), card, options_,
                  file.empty() ? nullptr : load_tuning(file).for_card(card));
}

Tally* Call::own_log() const {
  return options_.logs_calls ? &exit_log(options_.call_log_file, !is_on_cpu()) : nullptr;
}

void Call::check_tier() const {
  const Tier tier = options_.tier;
  if (tier == Tier::kAny || (tier == Tier::kCpu) == is_on_cpu()) return;
  fail(Status::kNoKernel, "the tier '", name_of(tier), "' is forced, but the arrays are on ",
       is_on_cpu() ? "the CPU" : "a GPU", "; move them, or unset tier and FATATTN_TIER");
}

void* Call::workspace(uint64_t bytes) const {
  if (bytes == 0) return nullptr;
  if (!raw_.workspace || raw_.workspace_bytes < bytes) {
    bad_value("the workspace has ", raw_.workspace ? raw_.workspace_bytes : 0,
              " bytes, but this call needs ", bytes, "; the query gives the size");
  }
  if (reinterpret_cast<uintptr_t>(raw_.workspace) % 16) {
    bad_value("the workspace must be 16-byte aligned");
  }
  return raw_.workspace;
}

PlanWriter::PlanWriter(fatattn_plan* plan) : given_(plan), size_(known_size(plan, "plan")) {
  std::memcpy(&known_, plan, size_);
  if (wants_explanation() && !known_.explanation) {
    bad_value("plan.explanation is null, but plan.explanation_bytes is ", known_.explanation_bytes);
  }
}

void PlanWriter::explain(const std::string& text) const {
  copy_text(known_.explanation, known_.explanation_bytes, text);
}

void PlanWriter::write(Tier tier, const std::string& kernel, uint64_t workspace_bytes,
                       const char* fallback) {
  known_.workspace_bytes = workspace_bytes;
  known_.fallback = fallback;
  known_.tier = int32_t(tier);
  copy_text(known_.kernel, sizeof(known_.kernel), kernel);
  std::memcpy(given_, &known_, size_);
}

}  // namespace fatattn
