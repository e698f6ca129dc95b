#include "dispatch/explain.h"

#include "core/error.h"
#include "dispatch/candidates.h"

namespace fatattn {
namespace {

std::string describe(const KeySplit& split) {
  if (split.parts.value() == 1) return "not split";
  return split.by_shares ? concat("shared out over ", split.parts.value(), " parts, on the device")
                         : concat("cut into at most ", split.parts.value(), " parts per sequence");
}

std::string describe(const Pass& pass, const Target& target) {
  const Launch& launch = pass.launch;
  std::string text =
      concat("kernel:    ", kernel_name(pass, target.build), " (tier ",
             name_of(pass.candidate->tier), ", image ", target.image(launch.group)->name(), ")\n");
  text += concat("  takes:   sequences of ", pass.split.min_queries, " to ", pass.split.max_queries,
                 " query tokens\n");
  text += concat("  launch:  ", launch.blocks, " blocks of ", launch.threads, " threads");
  if (launch.shared_bytes) text += concat(", ", launch.shared_bytes, " bytes of shared memory");
  text += concat("\n  keys:    ", describe(pass.split), "\n");
  for (int i = 0; kAttentionCandidates[i] != pass.candidate; ++i) {
    text += concat("  refused: ", target.build[kAttentionCandidates[i]->group].name, ": ",
                   pass.refusals[i], "\n");
  }
  return text;
}

}  // namespace

std::string kernel_name(const Pass& pass, const Build& build) {
  return concat(build[pass.launch.group].name, "_",
                pass.candidate->variant_name(pass.launch.variant));
}

std::string describe(const Target& target) {
  const Device& device = target.device;
  return concat("device:    ", device.name, " (sm_", device.sm, ", ", device.multiprocessors,
                " multiprocessors)", target.sm == device.sm ? "" : concat(", as sm_", target.sm),
                "\ntuning:    sm_", target.tuning.sm, " row, ", target.tuning.origin, "\n");
}

std::string describe(const AttentionProblem& problem) {
  return concat("attention: batch ", problem.batch, ", up to ", problem.max_queries,
                " queries and ", problem.max_keys, " keys, heads ", problem.heads, "/",
                problem.kv_heads, ", head size ", problem.dim(), "/", problem.value_dim(), ", q ",
                name_of(problem.q.layout.format), ", k ", name_of(problem.k.layout.format), ", v ",
                name_of(problem.v.layout.format),
                problem.page_table ? concat(", pages of ", problem.page_size) : "", "\n");
}

std::string explain(const Decision& decision, const Target& target) {
  std::string text = describe(target);
  if (decision.pass_count == 0) text += "kernel:    none, as there is nothing to compute\n";
  for (int i = 0; i < decision.pass_count; ++i) text += describe(decision.passes[i], target);
  if (decision.fallback) text += "fallback:  yes, this GPU's tensor cores are not used\n";
  return text + concat("workspace: ", decision.workspace_bytes, " bytes\n");
}

}  // namespace fatattn
