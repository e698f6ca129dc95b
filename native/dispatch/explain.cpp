#include "dispatch/explain.h"

#include "fatkernels/runtime/error.h"

namespace fatattn {
namespace {

std::string describe(const KeySplit& split) {
  if (split.parts.value() == 1) return "not split";
  return split.is_stream_k
             ? concat("shared out over ", split.parts.value(), " parts, on the device")
             : concat("cut into at most ", split.parts.value(), " parts per sequence");
}

std::string kernel_name(const Pass& pass, const Build& build) {
  return concat(build[pass.launch.group].name, "_",
                pass.candidate->variant_name(pass.launch.variant));
}

std::string kernel_line(const std::string& name, Tier tier, Group group, const Target& target) {
  return concat("kernel:    ", name, " (tier ", name_of(tier), ", image ",
                target.image(group)->name(), ")\n");
}

std::string describe(const Launch& launch) {
  return concat(
      "  launch:  ", launch.blocks, " blocks of ", launch.threads, " threads",
      launch.shared_bytes ? concat(", ", launch.shared_bytes, " bytes of shared memory") : "",
      "\n");
}

std::string tuning_line(const TunedRow* row, const Target& target) {
  if (row) return concat("tuning:    ", row->origin, "\n");
  const std::string built_in =
      concat("tuning:    sm_", target.tuning.sm, " row, ", target.tuning.origin);
  if (!target.tuned) return built_in + "\n";
  return concat(built_in, "; ", target.tuned->file,
                target.heeds_tuned_rows() ? " has no row for this shape\n"
                                          : " is not used with tier, as_arch or batch_invariant\n");
}

template <class AnyDecision>
std::string framed(const std::string& kernels, const AnyDecision& decision, const Target& target) {
  return concat(describe(target), tuning_line(decision.row, target),
                kernels.empty() ? "kernel:    none, as there is nothing to compute\n" : kernels,
                decision.fallback ? "fallback:  yes, this GPU's tensor cores are not used\n" : "",
                "workspace: ", decision.workspace_bytes, " bytes\n");
}

std::string describe(const Pass& pass, const Target& target) {
  std::string text =
      kernel_line(kernel_name(pass, target.build), pass.candidate->tier, pass.launch.group, target);
  text +=
      concat("  takes:   sequences of ", pass.split.min_queries, " to ", pass.split.planned_queries,
             " query tokens\n", describe(pass.launch), "  keys:    ", describe(pass.split), "\n");
  for (const auto& [group, reason] : pass.refusals) {
    if (reason) text += concat("  refused: ", target.build[group].name, ": ", reason, "\n");
  }
  return text;
}

}  // namespace

std::string kernel_name(const Decision& decision, const Build& build) {
  std::string names = decision.pass_count ? "" : "none";
  for (int i = 0; i < decision.pass_count; ++i)
    names += (i ? "+" : "") + kernel_name(decision.passes[i], build);
  return names;
}

std::string describe(const Target& target) {
  const Device& device = target.device;
  return concat("device:    ", device.name, " (sm_", device.sm, ", ", device.multiprocessors,
                " multiprocessors)", target.sm == device.sm ? "" : concat(", as sm_", target.sm),
                "\n");
}

std::string describe(const AttentionProblem& problem) {
  return concat(problem.is_latent ? "mla:       batch " : "attention: batch ", problem.batch,
                ", up to ", problem.likely_queries, " queries and ", problem.likely_keys,
                " keys, heads ", problem.heads, "/", problem.kv_heads, ", head size ",
                problem.dim() + problem.rope_dim(), "/", problem.value_dim(), ", q ",
                name_of(problem.q.layout.format), ", k ", name_of(problem.k.layout.format), ", v ",
                name_of(problem.v.layout.format),
                problem.page_table ? concat(", pages of ", problem.page_size) : "", "\n");
}

std::string describe(const KdaProblem& problem) {
  const char* gates[] = {"log-decays", "softplus", "bounded sigmoid"};
  return concat("kda:       ", problem.batch, " sequences of up to ", problem.likely_tokens,
                " tokens, heads ", problem.heads / problem.group, "/", problem.heads,
                ", head size ", problem.dim(), "/", problem.value_dim(), ", ",
                name_of(problem.q.layout.format), ", gates: ", gates[int(problem.gate)],
                problem.has_scalar_gate ? " per head\n" : " per channel\n");
}

std::string explain(const Decision& decision, const Target& target) {
  std::string text;
  for (int i = 0; i < decision.pass_count; ++i) text += describe(decision.passes[i], target);
  if (decision.padding.blocks && decision.pass_count)
    text += "padding:   one more launch zeroes the rows of no sequence; out= spares it\n";
  return framed(text, decision, target);
}

std::string explain(const KdaDecision& decision, const Target& target) {
  if (decision.step_count == 0) return framed("", decision, target);
  const auto& [launch, config] = decision.steps[decision.step_count - 1];
  std::string text = kernel_line(kernel_name(decision), decision.tier, launch.group, target);
  for (int i = 0; i < decision.step_count; ++i) text += describe(decision.steps[i].launch);
  text += concat("  state:   each head's rows in ", config.value_blocks, " block(s)\n  tokens:  ",
                 config.segments.records
                     ? concat("cut into exact segments of ", config.segments.segment_tokens, "\n")
                     : "not cut\n");
  if (decision.refusal) text += concat("  refused: kda_mma: ", decision.refusal, "\n");
  return framed(text, decision, target);
}

}  // namespace fatattn
