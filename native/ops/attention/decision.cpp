#include "ops/attention/decision.h"

#include <optional>

#include "ops/attention/common/constraints.h"
#include "ops/attention/common/split_plan.h"
#include "ops/attention/common/workspace.h"
#include "ops/attention/tuning.h"
#include "ops/attention/usage.h"

namespace fatattn {
namespace {

// Hopper has a model of each kernel's time. It serves where the choice is close, and all requests
// are known to have as many queries.
std::optional<bool> is_decode_quicker(const AttentionProblem& problem, const TunedTarget& target) {
  const int64_t queries = problem.likely_queries;
  if (queries == 1 || queries > kMostDecodeRows || queries * problem.group <= 16 ||
      !has_even_queries(problem))
    return std::nullopt;
  const Pass pass{problem, 1, problem.max_queries, queries, true};
  if (first_taker(kernels_for(problem), pass, target).group != Group::decode_mma_hopper)
    return std::nullopt;
  const bool fits_one_block = queries * problem.group <= kMostDecodeRows;
  if (fits_one_block && !target.allows(Tier::kWgmma)) return true;
  return hopper_decode_us(pass, target) <
         hopper_prefill_us(problem, target) * (fits_one_block ? kHopperPrefill.margin : 1);
}

// The decode kernel reads the cache again for every 32 rows, so a large group crosses over sooner.
int most_decode_queries(const AttentionProblem& problem, const TunedTarget& target,
                        const Overrides& overrides) {
  const auto& list = kernels_for(problem);
  if (problem.is_latent || problem.has_latent_layout() ||
      refusal_of(list, *list.broadest, {problem}, target))
    return kStepQueries;
  const Crossover& crossover = target.tuning(kCrossovers);
  const Type type = working_type(problem);
  const bool converts = problem.q.layout.format != type || converts_cache(problem);
  const int rows =
      value_or(overrides.crossover_rows, converts ? crossover.converted_rows : crossover.rows);
  const int queries = fk::clamp(rows / problem.group, 1, kMostDecodeRows);
  if (const auto is_quicker =
          overrides.crossover_rows ? std::nullopt : is_decode_quicker(problem, target))
    return int(*is_quicker ? problem.likely_queries
                           : fk::min<int64_t>(queries, problem.likely_queries - 1));
  // Beside prompts, most short requests have one token, and further blocks of rows would stand
  // idle.
  const bool may_be_mixed =
      target.options.batch_invariant || (problem.cu_seqlens_q && problem.likely_queries > queries);
  return may_be_mixed ? fk::clamp(kMostDecodeRows / problem.group, 1, kStepQueries) : queries;
}

// Beside a prompt over a cache, most requests have one token. A kernel with rows for more would
// be slower for them, so they get a pass of their own.
int fewest_decode_queries(const AttentionProblem& problem, const TunedTarget& target) {
  if (problem.cu_seqlens_k || problem.batch == 1 || target.options.batch_invariant)
    return kStepQueries;
  return fk::max(kFewestDecodeRows / problem.group, 1);
}

// Beside a prompt, there are enough single tokens to fill the card. In prefill_mma each
// would leave all of a block's warps idle but one.
bool is_mostly_steps(const AttentionProblem& problem, const TunedTarget& target) {
  const int64_t others = problem.batch - 1;
  return problem.likely_queries * problem.group >= target.tuning(kCrossovers).prompt_rows &&
         others * problem.kv_heads >= target.device.multiprocessors &&
         problem.packed_queries - problem.likely_queries <=
             others * fewest_decode_queries(problem, target);
}

// Such a kernel reads the cache at full speed for any number of rows, so one launch does it all.
bool suits_short_requests(const AttentionDecision::Part& part, const TunedTarget& target) {
  if (target.options.batch_invariant || target.options.splits) return false;
  const PassPlan& plan = part.selection.plan;
  const Group group = plan.main().group;
  const bool on_mma = target.tuning(kCrossovers).mixes_on_mma;
  if (group == Group::decode_wgmma || group == Group::mla_mma_hopper) return true;
  if (group == Group::mla_wgmma || (group == Group::mla_mma && on_mma)) return true;
  if (plan.slab_rounds || converts_cache(part.pass.problem)) return false;
  return group == Group::prefill_wgmma ||
         (group == Group::prefill_mma && on_mma && !is_mostly_steps(part.pass.problem, target));
}

std::string describe(const KeySplit& split) {
  if (split.keeps_splits)
    return concat("cut into at most ", split.fair_parts.value(), " parts per sequence");
  if (split.parts.value() == 1) return "not split";
  return split.is_stream_k
             ? concat("shared out over ", split.parts.value(), " parts, on the device")
             : concat("cut into at most ", split.parts.value(), " parts per sequence");
}

std::string describe(const PassPlan& plan) {
  if (plan.uses_mail)
    return concat(describe(plan.split), ", which send their results to the last few");
  if (!plan.gang_places) return describe(plan.split);
  const std::string gangs = concat("shared out by gangs over ", plan.gang_places,
                                   " blocks, as the lengths on the device need");
  return plan.split.parts.value() == 1 ? gangs : concat(describe(plan.split), "; or ", gangs);
}

std::string cache_line(const Pass& pass, const PassPlan& plan) {
  if (pass.is_spill)
    return "  cache:   read in place, which is slower; it runs only if the keys outgrow a slab\n";
  if (!plan.slab_rounds) return "";
  return concat("  cache:   copied to the workspace as 16-bit rows, in ", plan.slab_rounds,
                plan.slab_rounds == 1 ? " slab\n" : " slabs\n");
}

}  // namespace

// For a few blocks of rows.
float hopper_prefill_us(const AttentionProblem& problem, const TunedTarget& target) {
  const float dim = float(round_up(fk::max(problem.dim(), problem.value_dim()), 32));
  const float keys = float(most_tiles(problem, problem.likely_queries) * kTileKeys);
  const float streams = float(problem.batch) * float(problem.kv_heads);
  const int64_t rows = problem.likely_queries * problem.group;
  const float bytes = float(row_bytes(problem.k.layout.format, problem.dim()) +
                            row_bytes(problem.v.layout.format, problem.value_dim()));
  const PrefillCosts& costs = kHopperPrefill;
  const float products =
      streams * float(round_up(rows, 64)) * keys * 4 * dim / costs.flops_per_us *
      (converts_cache(problem) || !target.allows(Tier::kWgmma) ? costs.slowdown : 1);
  const float items = streams * float(ceil_div(rows, 128)) / float(target.device.multiprocessors);
  return fk::max(streams * keys * bytes / hopper_bytes_per_us(target), products) +
         items * costs.item_us +
         (keys > costs.whole_keys ? costs.cutting_us + dim * costs.channel_us : costs.start_us);
}

AttentionDecision::AttentionDecision(const AttentionProblem& problem, const TunedTarget& target,
                                     bool needs_plans) {
  if (problem.zeroes_padding) padding = select_tierless(padding_of(problem), target);
  if (problem.is_empty()) return;
  workspace_bytes = fatattn::workspace_bytes(problem, target);
  row = target.tuned_row(problem);
  const Overrides overrides = row ? row->overrides : Overrides{};

  const int64_t crossover = most_decode_queries(problem, target, overrides);
  const auto part_for = [&](int64_t min_queries, int64_t queries, bool is_spill = false) {
    const bool is_last = queries == problem.likely_queries;
    const Pass pass{.problem = problem,
                    .min_queries = min_queries,
                    .max_queries = is_last ? problem.max_queries : queries,
                    .planned_queries = queries,
                    .is_short = queries <= crossover,
                    .overrides = is_last ? overrides : Overrides{},
                    .is_spill = is_spill};
    const auto& list = kernels_for(problem);
    // The passes of a packed batch follow from the last one's plan.
    return Part{pass, needs_plans || problem.cu_seqlens_q ? select(list, pass, target, pass)
                                                          : choose(list, pass, target, pass)};
  };
  const auto add = [&](const Part& part) {
    parts.push_back(part);
    if (!fallback) fallback = part.selection.fallback;
  };
  Part last = part_for(1, problem.likely_queries);
  if (problem.cu_seqlens_q && problem.likely_queries > crossover &&
      !suits_short_requests(last, target)) {
    const int64_t fewest = fewest_decode_queries(problem, target);
    if (fewest < crossover) add(part_for(1, fewest));
    add(part_for(fewest < crossover ? fewest + 1 : 1, crossover));
    last.pass.min_queries = last.selection.plan.split.min_queries = crossover + 1;
  }
  add(last);
  if (last.selection.plan.may_spill)
    add(part_for(last.pass.min_queries, problem.likely_queries, true));
}

std::string AttentionDecision::name(const Build& build) const {
  if (parts.empty()) return "none";
  std::string names = parts[0].selection.name(build);
  for (int index = 1; index < parts.size(); ++index)
    names += concat("+", parts[index].selection.name(build));
  return names;
}

Tier AttentionDecision::tier() const {
  Tier lowest = parts.empty() ? Tier::kSimt : Tier::kTcgen05;
  for (const Part& part : parts) lowest = fk::min(lowest, part.selection.kernel->tier);
  return lowest;
}

std::string AttentionDecision::explain(const AttentionProblem& problem,
                                       const TunedTarget& target) const {
  std::string text;
  for (const auto& [pass, selection] : parts) {
    text +=
        concat(kernel_line(selection, target), "  takes:   sequences of ", pass.min_queries, " to ",
               pass.planned_queries, " query tokens\n", launch_line(selection.plan.main()),
               "  keys:    ", describe(selection.plan), "\n", cache_line(pass, selection.plan),
               refusal_lines(kernels_for(problem), pass, target));
  }
  if (padding && !parts.empty())
    text += "padding:   one more launch zeroes the rows of no sequence; out= spares it\n";
  return target.explain(row, text, fallback, workspace_bytes);
}

void AttentionDecision::launch(const AttentionProblem& problem, void* workspace,
                               gpu::Stream& stream) const {
  if (padding) padding->launch(padding_of(problem), nullptr, stream);
  for (const auto& [pass, selection] : parts) selection.launch(pass, workspace, stream);
}

}  // namespace fatattn
