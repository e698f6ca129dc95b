// Runs every entry point on the CPU, and queries it for typical cards. No GPU is involved: the
// registry here only claims that every group was built, so that every planner is reached.
#include <cstdio>
#include <cstdlib>

#include "api/options.h"
#include "fuzz_arguments.h"
#include "ops/attention/args.h"
#include "ops/attention/common/workspace.h"
#include "ops/attention/decision.h"
#include "ops/attention/usage.h"
#include "ops/gather/args.h"
#include "ops/gather/kernels.h"
#include "ops/indexer/args.h"
#include "ops/indexer/kernels.h"
#include "ops/kda/args.h"
#include "ops/kda/decision.h"
#include "ops/kda/usage.h"

const fk::Build& fk::this_build() {
#define FAT_ABSENT_GROUP(name) KernelGroup{#name, true, parse_images("61-real 75-real 80-virtual")},
#define FAT_BUILT_GROUP(name, verified, images) FAT_ABSENT_GROUP(name)
  static const Build build{{
#include "kernel_groups.inc"
                           },
                           parse_images("61-real 75-real 80-virtual")};
  return build;
}

namespace fatattn {
namespace {

#define REQUIRE(condition) ((condition) ? void() : (std::puts(#condition), std::abort()))

void check_launches(const Plan& plan, const Target& target) {
  for (const Launch& launch : plan.launches()) {
    REQUIRE(launch.grid.blocks() >= 0 && launch.threads > 0 && launch.threads <= 1024);
    REQUIRE(launch.shared_bytes <= target.shared_bytes_per_block);
  }
}

uint64_t checked_workspace(const AttentionProblem& problem, const TunedTarget& target) {
  const AttentionDecision decision(problem, target);
  for (const auto& [pass, selection] : decision.parts) {
    check_launches(selection.plan, target);
    const KeySplit& split = selection.plan.split;
    const Group group = selection.kernel->group;
    const double parts = split.parts.value();
    const double slots = group == Group::prefill_mma || group == Group::prefill_wgmma ? parts
                         : split.keeps_splits
                             ? fk::min(double(problem.batch), 2 * parts) * split.fair_parts.value()
                         : split.is_stream_k ? 2 * parts
                                             : parts * double(problem.batch);
    const double room = double(decision.workspace_bytes - partials_offset(problem));
    const bool is_whole = (split.keeps_splits ? split.fair_parts : split.parts).value() == 1;
    REQUIRE(is_whole || 4 * slots * double(split.slot_floats) <= room);
  }
  return decision.workspace_bytes;
}

uint64_t checked_workspace(const KdaProblem& problem, const TunedTarget& target) {
  const KdaDecision decision(problem, target);
  if (!decision.selection) return decision.workspace_bytes;
  const KdaPlan& plan = decision.selection->plan;
  const Segments& segments = plan.config.segments;
  check_launches(plan, target);
  for (const Launch& launch : plan.launches()) {
    if (launch.group != Group::kda_mma || launch.variant >= kChunkVariants) continue;
    const KdaConfig& config = &launch > &plan.main() ? plan.for_tails : plan.config;
    REQUIRE(launch.threads >= fk::min(segments.dim, kGateBiasThreads));
    REQUIRE(config.stages > config.preparing_warps);  // each fetches a chunk ahead
  }
  REQUIRE(decision.tier() == Tier::kSimt || plan.config.preparing_warps > 0);
  REQUIRE(decision.tier() != Tier::kWgmma || plan.main().threads >= segments.dim);
  REQUIRE(4.0 * segments.records * problem.heads * segments.rows * segments.dim <=
          double(decision.workspace_bytes));
  return decision.workspace_bytes;
}

template <class Decision>
uint64_t checked_single(const typename Decision::Problem& problem, const TunedTarget& target) {
  const Decision decision(problem, target);
  if (decision.selection) check_launches(decision.selection->plan, target);
  return decision.workspace_bytes;
}

uint64_t checked_workspace(const GatherProblem& problem, const TunedTarget& target) {
  return checked_single<GatherDecision>(problem, target);
}

uint64_t checked_workspace(const IndexerProblem& problem, const TunedTarget& target) {
  return checked_single<IndexerDecision>(problem, target);
}

// Whatever a tuning file asks, the plan fits the card and the same workspace.
template <class Problem>
void check_tuned(Arguments& fuzz, const Problem& problem, const fatattn_call& call,
                 uint64_t bytes) {
  const auto wanted = [&] {
    return fuzz.one_in(8) ? fuzz.between(0, 1 << 16) : fuzz.between(0, 20);
  };
  TunedGpu gpu;
  gpu.rows[shape_of(problem).shape_class()].overrides = {
      fuzz.pick({Tier::kAny, Tier::kMma, Tier::kWgmma}),
      wanted(),
      16 * wanted(),
      wanted(),
      wanted(),
      wanted(),
      wanted()};
  const Device card = typical_device(call.device_ordinal);
  const Options options = resolve_options(call.options);
  REQUIRE(checked_workspace(problem, {this_build(), card, options}) == bytes);
  REQUIRE(checked_workspace(problem, {this_build(), card, options, &gpu}) == bytes);
}

bool succeeds(fatattn_status status) {
  REQUIRE(status == FATATTN_OK || (status < FATATTN_ERROR_DEVICE && *fatattn_last_error()));
  return status == FATATTN_OK;
}

template <class Args, class Reader = std::nullptr_t>
void call(Arguments& fuzz, Args args, fatattn_status (*query)(const Args*, fatattn_plan*),
          fatattn_status (*run)(const Args*), Reader read = nullptr) {
  const auto choice = [&](int least, int most) {
    return fuzz.spoiled(fuzz.one_in(4) ? fuzz.between(least, most) : 0);
  };
  const fatattn_options options{
      sizeof(options), choice(1, 5), fuzz.one_in(8) ? fuzz.pick({61, 75, 86}) : 0,
      choice(1, 1024), choice(1, 2), choice(1, 2),
      choice(1, 2),    choice(1, 2), 0};
  args.struct_size = fuzz.one_in(32) ? fuzz.between(0, sizeof(args)) : sizeof(args);
  args.call = {fuzz.spoiled<int>(FATATTN_DEVICE_CUDA_MODEL),
               fuzz.spoiled(fuzz.pick({90, 61, 75, 80, 86, 100, 120})),
               nullptr,
               nullptr,
               0,
               &options};
  std::vector<char> text(fuzz.between(0, 2000));
  fatattn_plan plan{sizeof(plan), text.data(), text.size(), 0, nullptr, {}, 0};
  const bool is_planned = succeeds(query(&args, &plan));
  if constexpr (!std::is_null_pointer_v<Reader>) {
    if (is_planned && args.struct_size == sizeof(args) &&
        args.call.device_type == FATATTN_DEVICE_CUDA_MODEL) {
      check_tuned(fuzz, read(args, Purpose::kQuery), args.call, plan.workspace_bytes);
    }
  }
  if (!fuzz.may_run()) return;

  args.call.device_type = FATATTN_DEVICE_CPU;
  fatattn_call_log* log = nullptr;
  if (fuzz.one_in(4)) fatattn_call_log_open(&log);
  succeeds(run(&args));
  const char *table, *json;
  REQUIRE(succeeds(fatattn_call_log_read(log, &table, &json)) == bool(log));
  fatattn_call_log_close(log);
}

// The leading axes of q and of the cache, and the arrays that describe them.
template <class Args>
std::pair<std::vector<int64_t>, std::vector<int64_t>> lay_out(Arguments& fuzz, Args& args,
                                                              int64_t batch) {
  std::vector<int64_t> queries{batch, fuzz.length()}, keys{batch, fuzz.length()};
  if (fuzz.one_in(3)) {
    queries = {fuzz.length()};
    args.cu_seqlens_q = fuzz.indices({batch + 1}, 2);
    args.max_seqlen_q = fuzz.spoiled(fuzz.length());
  }
  if (fuzz.one_in(2)) {
    keys[0] = fuzz.length();
    args.page_table = fuzz.indices({batch, fuzz.length()}, 1);
  }
  if (fuzz.one_in(2)) args.kv_lens = fuzz.indices({batch}, 3);
  if constexpr (requires { args.causal; }) args.causal = fuzz.spoiled(fuzz.between(0, 1));
  return {queries, keys};
}

std::vector<int64_t> with(std::vector<int64_t> outer, std::initializer_list<int64_t> inner) {
  outer.insert(outer.end(), inner);
  return outer;
}

void attention(Arguments& fuzz) {
  fatattn_attention_args args{};
  const int64_t batch = fuzz.length(), kv_heads = fuzz.heads(), heads = kv_heads * fuzz.heads();
  const int64_t dim = fuzz.channels(), value_dim = fuzz.one_in(4) ? fuzz.channels() : dim;
  const fatattn_type type = fuzz.float_type();
  auto [queries, keys] = lay_out(fuzz, args, batch);
  if (fuzz.one_in(8)) {
    keys = {fuzz.length()};
    args.cu_seqlens_k = fuzz.indices({batch + 1}, 2);
  }
  const auto format = [&] {
    return fuzz.one_in(2) ? fuzz.between(FATATTN_F32, FATATTN_Q4_0) : type;
  };
  const fatattn_type k_format = format(), v_format = format();
  args.q = fuzz.tensor(type, with(queries, {heads, dim}));
  args.k = fuzz.cache(k_format, with(keys, {kv_heads, dim}));
  args.v = fuzz.cache(v_format, with(keys, {kv_heads, value_dim}));
  args.out = fuzz.tensor(type, with(queries, {heads, value_dim}));
  args.lse = fuzz.maybe(FATATTN_F32, with(queries, {heads}));
  args.mask = fuzz.maybe(fuzz.pick<int>({FATATTN_BOOL, FATATTN_F16}),
                         {fuzz.pick<int64_t>({1, batch}), 1, queries.back(), keys.back()});
  args.sinks = fuzz.maybe(type, {heads});
  args.alibi_slopes = fuzz.maybe(FATATTN_F32, {batch, heads});
  args.k_scales = fuzz.maybe(FATATTN_F32, {kv_heads});
  args.v_scales = fuzz.maybe(FATATTN_F32, {1});
  args.present = fuzz.spoiled(fuzz.between(0, 7) | fuzz.between(0, 1) * FATATTN_ZERO_PADDING);
  args.window_left = fuzz.spoiled(args.present & FATATTN_HAS_WINDOW_LEFT ? fuzz.length() : 0);
  args.window_right = fuzz.spoiled<int64_t>(0);
  args.max_seqlen_k = fuzz.spoiled<int64_t>(0);
  args.k_format = fuzz.spoiled(k_format);
  args.v_format = fuzz.spoiled(v_format);
  for (float* number : {&args.scale, &args.softcap, &args.k_scale, &args.v_scale})
    *number = fuzz.spoiled(0.0f);
  call(fuzz, args, fatattn_attention_query, fatattn_attention, read_attention);
}

void mla(Arguments& fuzz) {
  fatattn_mla_args args{};
  const int64_t heads = fuzz.heads(), rope = fuzz.one_in(2) ? 64 : 0;
  const int64_t dim = fuzz.one_in(4) ? fuzz.channels() : 576 - rope;
  const fatattn_type type = fuzz.float_type();
  const auto [queries, keys] = lay_out(fuzz, args, fuzz.length());
  args.v_dim = fuzz.spoiled(fk::min<int64_t>(dim, 512));
  args.q = fuzz.tensor(type, with(queries, {heads, dim}));
  args.cache = fuzz.tensor(type, with(keys, {dim}));
  if (rope) args.q_rope = fuzz.tensor(type, with(queries, {heads, rope}));
  if (rope) args.k_rope = fuzz.tensor(type, with(keys, {rope}));
  args.out = fuzz.tensor(type, with(queries, {heads, fk::min<int64_t>(dim, 512)}));
  args.lse = fuzz.maybe(FATATTN_F32, with(queries, {heads}));
  args.present =
      fuzz.spoiled<uint32_t>(FATATTN_HAS_SCALE | fuzz.between(0, 1) * FATATTN_ZERO_PADDING);
  args.scale = fuzz.spoiled(0.1f);
  if (!needs_gathering(args)) call(fuzz, args, fatattn_mla_query, fatattn_mla, read_mla);
}

void gathered_mla(Arguments& fuzz) {
  fatattn_mla_args args{};
  const int64_t batch = fuzz.length(), heads = fuzz.heads();
  const fatattn_type type = fuzz.float_type();
  const fatattn_type format =
      fuzz.pick<int>({type, FATATTN_E4M3, FATATTN_FP8_DS_MLA, FATATTN_FP8_DS_V4});
  const int64_t dim = fuzz.channels_of(format);
  const auto [queries, keys] = lay_out(fuzz, args, batch);
  args.v_dim = fuzz.spoiled(fk::min<int64_t>(dim, 512));
  args.q = fuzz.tensor(type, with(queries, {heads, dim}));
  args.cache = fuzz.cache(format, with(keys, {dim}));
  args.out = fuzz.tensor(type, with(queries, {heads, fk::min<int64_t>(dim, 512)}));
  for (fatattn_tensor* statistic : {&args.lse, &args.max_scores, &args.keys_lse})
    *statistic = fuzz.maybe(FATATTN_F32, with(queries, {heads}));
  args.sinks = fuzz.tensor(FATATTN_F32, {heads});
  if (!args.page_table.type && !args.kv_lens.type) {
    args.indices = fuzz.tensor(FATATTN_I32, with(queries, {fuzz.length()}));
    if (fuzz.one_in(2)) args.index_lens = fuzz.indices({batch}, 3);
    if (fuzz.one_in(2)) {
      args.extra_cache = fuzz.cache(format, {fuzz.length(), fuzz.length(), dim});
      args.extra_indices = fuzz.tensor(FATATTN_I32, with(queries, {fuzz.length()}));
      if (fuzz.one_in(2)) args.extra_index_lens = fuzz.indices(queries, 1);
    }
  }
  if (fuzz.one_in(8)) args.cache_scales = fuzz.tensor(FATATTN_F32, {1});
  args.present =
      fuzz.spoiled<uint32_t>(FATATTN_HAS_SCALE | fuzz.between(0, 1) * FATATTN_ZERO_PADDING);
  args.scale = fuzz.spoiled(0.1f);
  args.cache_format = fuzz.spoiled(format);
  args.cache_scale = fuzz.spoiled(0.0f);
  if (needs_gathering(args)) call(fuzz, args, fatattn_mla_query, fatattn_mla, read_gather);
}

void select_keys(Arguments& fuzz) {
  fatattn_select_keys_args args{};
  const int64_t batch = fuzz.length(), heads = fuzz.heads(), top = fuzz.length();
  const auto [queries, keys] = lay_out(fuzz, args, batch);
  if (!args.page_table.type) args.page_table = fuzz.indices({batch, fuzz.length()}, 0);
  if (!args.kv_lens.type) args.kv_lens = fuzz.indices(queries, 1);
  args.q = fuzz.tensor(FATATTN_E4M3, with(queries, {heads, 128}));
  args.weights = fuzz.tensor(FATATTN_F32, with(queries, {heads}));
  args.pool = fuzz.cache(FATATTN_FP8_DS_INDEX, with(keys, {128}));
  args.out = fuzz.tensor(FATATTN_I32, with(queries, {top}));
  args.top = fuzz.spoiled(top);
  call(fuzz, args, fatattn_select_keys_query, fatattn_select_keys, read_indexer);
}

void append_latent(Arguments& fuzz) {
  fatattn_append_latent_args args{};
  const fatattn_type type = fuzz.float_type();
  const fatattn_type format = fuzz.pick<int>(
      {type, FATATTN_E4M3, FATATTN_FP8_DS_MLA, FATATTN_FP8_DS_V4, FATATTN_FP8_DS_INDEX});
  const int64_t tokens = fuzz.length(), dim = fuzz.channels_of(format), rope = fuzz.pick({0, 64});
  args.x = fuzz.tensor(type, {tokens, dim - rope});
  if (rope) args.k_rope = fuzz.tensor(type, {tokens, rope});
  args.cache = fuzz.cache(format, {fuzz.length(), fuzz.length(), dim});
  args.slots = fuzz.indices({tokens}, 3);
  if (fuzz.one_in(8)) args.cache_scales = fuzz.tensor(FATATTN_F32, {1});
  args.present = fuzz.spoiled<uint32_t>(0);
  args.cache_format = fuzz.spoiled(format);
  args.cache_scale = fuzz.spoiled(0.0f);
  call(fuzz, args, fatattn_append_latent_query, fatattn_append_latent);
}

void kda(Arguments& fuzz) {
  fatattn_kda_args args{};
  const int64_t sequences = fuzz.length(), key_heads = fuzz.heads(),
                heads = key_heads * fuzz.between(1, 2);
  const int64_t dim = fuzz.channels() / fuzz.pick({1, 8}),
                value_dim = fuzz.channels() / fuzz.pick({1, 8});
  const fatattn_type type = fuzz.float_type();
  std::vector<int64_t> tokens{sequences, fuzz.length()};
  if (fuzz.one_in(2)) {
    tokens[0] = 1;
    args.cu_seqlens = fuzz.indices({sequences + 1}, 2);
    args.max_seqlen = fuzz.spoiled(fuzz.length());
  }
  if (fuzz.one_in(3)) args.state_indices = fuzz.indices({sequences}, 2);
  if (fuzz.one_in(6)) args.state_indices = fuzz.indices({sequences, tokens[1]}, 2);
  if (fuzz.one_in(6)) args.accepted = fuzz.indices({sequences}, 2);
  args.q = fuzz.tensor(type, with(tokens, {key_heads, dim}));
  args.k = fuzz.tensor(type, with(tokens, {key_heads, dim}));
  args.v = fuzz.tensor(type, with(tokens, {heads, value_dim}));
  args.out = fuzz.tensor(type, with(tokens, {heads, value_dim}));
  args.g = fuzz.tensor(fuzz.float_type(),
                       fuzz.one_in(2) ? with(tokens, {heads}) : with(tokens, {heads, dim}));
  args.beta = fuzz.tensor(type, with(tokens, {heads}));
  args.a_log = fuzz.maybe(FATATTN_F32, {heads});
  args.dt_bias = fuzz.maybe(FATATTN_F32, {heads, dim});
  args.initial_state = fuzz.maybe(fuzz.float_type(), {sequences, heads, value_dim, dim});
  args.final_state = fuzz.one_in(2) ? args.initial_state
                                    : fuzz.maybe(FATATTN_F32, {sequences, heads, value_dim, dim});
  args.present = fuzz.spoiled(
      fuzz.pick<uint32_t>({0, FATATTN_HAS_SCALE, FATATTN_HAS_LOWER_BOUND, FATATTN_ZERO_PADDING}));
  args.beta_logits = fuzz.spoiled(1);
  args.normalize_qk = fuzz.spoiled(1);
  args.scale = fuzz.spoiled(0.0f);
  args.lower_bound = fuzz.spoiled(args.present == FATATTN_HAS_LOWER_BOUND ? -5.0f : 0);
  call(fuzz, args, fatattn_kda_query, fatattn_kda, read_kda);
}

void short_conv(Arguments& fuzz) {
  fatattn_short_conv_args args{};
  const int64_t sequences = fuzz.length(), channels = fuzz.channels(), taps = fuzz.between(2, 4);
  const bool is_packed = fuzz.one_in(2), has_drafts = fuzz.one_in(3);
  const std::vector<int64_t> shape{is_packed ? 1 : sequences, fuzz.length(), channels};
  args.x = fuzz.tensor(fuzz.float_type(), shape);
  args.out = fuzz.tensor(args.x.type ? args.x.type : FATATTN_F16, shape);
  args.weight = fuzz.tensor(fuzz.float_type(), {channels, taps});
  args.bias = fuzz.maybe(FATATTN_F32, {channels});
  args.state = fuzz.maybe(FATATTN_BF16, {sequences, channels, taps - 1 + has_drafts * shape[1]});
  args.has_state = fuzz.maybe(FATATTN_BOOL, {sequences});
  if (is_packed) args.cu_seqlens = fuzz.indices({sequences + 1}, 2);
  if (has_drafts) args.accepted = fuzz.indices({sequences}, 2);
  if (fuzz.one_in(3)) args.state_indices = fuzz.indices({sequences}, 1);
  args.present = fuzz.spoiled(fuzz.between(0, 1) * FATATTN_ZERO_PADDING);
  args.activation = fuzz.spoiled(fuzz.between(0, 3));
  call(fuzz, args, fatattn_short_conv_query, fatattn_short_conv);
}

void gated_norm(Arguments& fuzz) {
  fatattn_gated_norm_args args{};
  std::vector<int64_t> shape(fuzz.between(0, 3));
  for (int64_t& size : shape) size = fuzz.length();
  shape.push_back(fuzz.channels());
  const fatattn_type type = fuzz.float_type();
  args.x = fuzz.tensor(type, shape);
  args.out = fuzz.one_in(2) ? args.x : fuzz.tensor(type, shape);
  args.gate = fuzz.tensor(fuzz.float_type(), shape);
  args.weight = fuzz.tensor(FATATTN_F32, {shape.back()});
  args.present = fuzz.spoiled<uint32_t>(FATATTN_HAS_EPS);
  args.eps = fuzz.spoiled(0.1f);
  args.activation = fuzz.spoiled(0);
  call(fuzz, args, fatattn_gated_norm_query, fatattn_gated_norm);
}

void append_kv(Arguments& fuzz) {
  fatattn_append_kv_args args{};
  const int64_t tokens = fuzz.length(), heads = fuzz.heads(), dim = fuzz.channels();
  const std::vector<int64_t> pool{fuzz.length(), fuzz.length(), heads, dim};
  args.k = fuzz.tensor(fuzz.float_type(), {tokens, heads, dim});
  args.v = fuzz.tensor(fuzz.float_type(), {tokens, heads, dim});
  args.k_cache = fuzz.cache(args.k_format = fuzz.between(FATATTN_F32, FATATTN_Q4_0), pool);
  args.v_cache = fuzz.cache(args.v_format = fuzz.between(FATATTN_F32, FATATTN_Q4_0), pool);
  args.slots = fuzz.indices({tokens}, 3);
  args.k_scales = fuzz.maybe(FATATTN_F32, {heads});
  args.present = fuzz.spoiled<uint32_t>(FATATTN_HAS_V_SCALE);
  args.v_scale = fuzz.spoiled(1.0f);
  if (fuzz.one_in(2)) {
    const std::vector<int64_t> table{fuzz.length(), dim / fuzz.pick({2, 4})};
    args.q = fuzz.maybe(fuzz.float_type(), {tokens, fuzz.heads(), dim});
    args.positions = fuzz.indices({tokens}, 1);
    args.cos = fuzz.tensor(fuzz.float_type(), table);
    args.sin = fuzz.tensor(FATATTN_F32, table);
    args.q_norm = fuzz.maybe(FATATTN_F16, {dim});
    args.k_norm = fuzz.maybe(FATATTN_F32, {dim});
    args.interleaved = fuzz.spoiled(fuzz.between(0, 1));
  }
  call(fuzz, args, fatattn_append_kv_query, fatattn_append_kv);
}

void quantize(Arguments& fuzz) {
  fatattn_quantize_args args{};
  std::vector<int64_t> shape(fuzz.between(0, FATATTN_MAX_RANK - 1));
  for (int64_t& size : shape) size = fuzz.length();
  shape.push_back(fuzz.channels());
  const fatattn_type format = fuzz.between(FATATTN_F32, FATATTN_Q4_0);
  args.values = fuzz.tensor(fuzz.float_type(), shape);
  args.stored = fuzz.cache(format, shape);
  args.format = fuzz.spoiled(format);
  if (fuzz.one_in(2)) return call(fuzz, args, fatattn_quantize_query, fatattn_quantize);
  call(fuzz, args, fatattn_dequantize_query, fatattn_dequantize);
}

void merge(Arguments& fuzz) {
  fatattn_merge_args args{};
  const int64_t rows = fuzz.length(), heads = fuzz.heads(), dim = fuzz.channels();
  const fatattn_type type = fuzz.float_type();
  std::vector<fatattn_tensor> outs, lses;
  args.count = fuzz.one_in(8) ? fuzz.between(0, FATATTN_MAX_MERGE_STACKS + 1) : 2;
  for (int index = 0; index < args.count; ++index) {
    const int64_t parts = fuzz.length();
    outs.push_back(fuzz.tensor(type, {parts, rows, heads, dim}));
    lses.push_back(fuzz.tensor(FATATTN_F32, {parts, rows, heads}));
  }
  args.outs = outs.data();
  args.lses = lses.data();
  args.out = fuzz.tensor(type, {rows, heads, dim});
  args.lse = fuzz.maybe(FATATTN_F32, {rows, heads});
  call(fuzz, args, fatattn_merge_query, fatattn_merge);
}

}  // namespace
}  // namespace fatattn

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace fatattn;
  Arguments fuzz(data, size);
  fuzz.pick({attention, attention, mla, gathered_mla, select_keys, append_latent, kda, short_conv,
             gated_norm, append_kv, quantize, merge})(fuzz);
  return 0;
}
