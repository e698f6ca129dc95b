#include "dispatch/run.h"

#include <mutex>
#include <set>

#include "fatkernels/runtime/error.h"
#include "ops/attention/common/split_plan.h"
#include "ops/cache/padding.h"

namespace fatattn {
namespace {

struct Log {
  std::mutex mutex;
  fatattn_log_callback callback = nullptr;
  void* user_data = nullptr;
  // Operations and causes. They are static text, so the address is the identity.
  std::set<std::pair<const char*, const char*>> reported;
};

Log& the_log() {
  static Log* const log = new Log;
  return *log;
}

void warn_once(const char* operation, const char* cause) {
  Log& log = the_log();
  std::unique_lock lock(log.mutex);
  if (!log.callback || !log.reported.emplace(operation, cause).second) return;
  const auto callback = log.callback;
  void* const user_data = log.user_data;
  lock.unlock();  // the callback may call the library
  callback(concat(operation,
                  " falls back to the simt tier. The tensor-core kernel was refused: ", cause, ".")
               .c_str(),
           user_data);
}

struct Workspace {
  char *start, *indices;
};

TensorMap map_cache(const AttentionProblem& problem, const Rows& cache, int box_keys) {
  if (problem.page_table)
    return gpu::map_rows(cache, problem.pages, problem.page_size, problem.kv_heads, box_keys);
  return gpu::map_rows(cache, problem.batch,
                       problem.cu_seqlens_k ? problem.packed_keys : problem.max_keys,
                       problem.kv_heads, box_keys);
}

template <class Config>
void run_pass(const AttentionParams<Config>& params, const Pass& pass, Workspace,
              gpu::Stream& stream) {
  stream.launch(pass.launch, &params);
}

void run_pass(const AttentionParams<PrefillPlan>& given, const Pass& pass, Workspace workspace,
              gpu::Stream& stream) {
  const auto& [problem, split, plan] = given;
  WgmmaParams params{{}, {}, {problem, split, plan.config}};
  params.prefill_params.config.summary.cells =
      reinterpret_cast<uint8_t*>(workspace.start + kCounterBytes);
  if (plan.deals_items)
    params.prefill_params.config.counter = reinterpret_cast<uint64_t*>(workspace.start);
  if (pass.launch.group == Group::prefill_wgmma) {
    params.k = map_cache(problem, problem.k, plan.config.box_keys);
    params.v = map_cache(problem, problem.v, plan.config.box_keys);
  }
  stream.launch(plan.summarize, &params.prefill_params);
  stream.launch(pass.launch, pass.candidate->tier == Tier::kWgmma
                                 ? &params
                                 : static_cast<void*>(&params.prefill_params));
  stream.launch(plan.join, &params.prefill_params);
}

void run_pass(const MlaParams& given, const Pass& pass, Workspace, gpu::Stream& stream) {
  if (pass.candidate->tier != Tier::kWgmma) return stream.launch(pass.launch, &given);
  MlaWgmmaParams params{{}, {}, given};
  if (given.config.uses_tma) {
    params.latent = map_cache(given.problem, given.problem.k, kMlaBoxKeys);
    params.rope = map_cache(given.problem, given.config.k_rope, kMlaBoxKeys);
  }
  stream.launch(pass.launch, &params);
}

void run_pass(Tcgen05Params params, const Pass& pass, Workspace workspace, gpu::Stream& stream) {
  params.config.place(workspace.indices, params.problem.batch);
  stream.launch(Group::mla_tcgen05_aids, kPrepareRequests, params);
  stream.launch(pass.launch.group, pass.launch.variant, params);
  if (params.split.parts.value() > 1) stream.launch(Group::mla_tcgen05_aids, kReduceSplits, params);
}

}  // namespace

void run_attention(const AttentionProblem& problem, const Decision& decision, void* workspace,
                   gpu::Stream& stream) {
  if (decision.fallback) warn_once(name_of(operation_of(problem)), decision.fallback);
  if (problem.zeroes_padding) {
    const PaddingProblem padding(problem);
    stream.launch(decision.padding, &padding);
  }
  for (int i = 0; i < decision.pass_count; ++i) {
    const Pass& pass = decision.passes[i];
    KeySplit split = pass.split;
    char* const memory = static_cast<char*>(workspace);
    split.partials = reinterpret_cast<float*>(memory + partials_offset(problem));
    std::visit(
        [&](const auto& config) {
          run_pass(AttentionParams<std::decay_t<decltype(config)>>{problem, split, config}, pass,
                   {memory, memory + decision.indices_offset}, stream);
        },
        pass.config);
  }
}

void run_kda(const KdaProblem& problem, const KdaDecision& decision, void* workspace,
             gpu::Stream& stream) {
  if (decision.fallback) warn_once("kda", decision.fallback);
  KdaParams params{problem, {}};
  for (int i = 0; i < decision.step_count; ++i) {
    params.config = decision.steps[i].config;
    params.config.segments.memory = static_cast<float*>(workspace);
    stream.launch(decision.steps[i].launch, &params);
  }
}

void set_log_callback(fatattn_log_callback callback, void* user_data) {
  Log& log = the_log();
  const std::lock_guard lock(log.mutex);
  log.callback = callback;
  log.user_data = user_data;
  log.reported.clear();
}

}  // namespace fatattn
