// fatattn._native: the C ABI for Python. Arguments are positional; fatattn/_operations.py names
// them.
#include <algorithm>
#include <cmath>

#include "bindings/call.h"

namespace bindings {
namespace {

using Object = nb::handle;

template <class Number>
Number number(const char* name, Object value, const char* expected) {
  Number result;
  if (PyBool_Check(value.ptr()) || !nb::try_cast(value, result)) {
    const std::string message =
        std::string(name) + " must be " + expected + ", not " + nb::repr(value).c_str();
    throw nb::type_error(message.c_str());
  }
  return result;
}

// Each of these leaves its field alone for None, and returns whether it was given.
bool read(const char* name, Object value, int64_t& field) {
  if (!value.is_none()) field = number<int64_t>(name, value, "an integer");
  return !value.is_none();
}

bool read(const char* name, Object value, float& field) {
  if (!value.is_none()) field = float(number<double>(name, value, "a number"));
  return !value.is_none();
}

// Returns whether it was a number.
bool read_scale(Call& call, const char* name, Object value, float& uniform, fatattn_tensor& array) {
  if (value.is_none() || !is_array(value)) return read(name, value, uniform);
  array = call.input(name, value);
  return false;
}

template <class Args>
void read_cache_format(Call& call, Args& args, int format, Object scale) {
  args.cache_format = format;
  if (read_scale(call, "cache_scale", scale, args.cache_scale, args.cache_scales))
    args.present |= FATATTN_HAS_CACHE_SCALE;
}

template <class Args>
void read_formats(Call& call, Args& args, int k_format, int v_format, Object k_scale,
                  Object v_scale) {
  args.k_format = k_format;
  args.v_format = v_format;
  if (read_scale(call, "k_scale", k_scale, args.k_scale, args.k_scales))
    args.present |= FATATTN_HAS_K_SCALE;
  if (read_scale(call, "v_scale", v_scale, args.v_scale, args.v_scales))
    args.present |= FATATTN_HAS_V_SCALE;
}

// A result that is allocated here is written whole.
template <class Args>
void read_out(Call& call, Object out, Args& args) {
  if (out.is_none()) {
    args.present |= FATATTN_ZERO_PADDING;
  } else {
    args.out = call.output("out", out);
  }
}

constexpr int64_t kBlockChannels = 32;

// Channels in the rows of a cache that the library has accepted.
int64_t channels_of(const fatattn_tensor& stored, fatattn_type format) {
  const int64_t size = stored.shape[stored.rank - 1];
  if (stored.type != FATATTN_U8 || fatattn_row_bytes(format, 1) == 1) return size;
  return size / fatattn_row_bytes(format, kBlockChannels) * kBlockChannels;
}

fatattn_tensor with_rows(fatattn_tensor like, fatattn_type type, int64_t row_size) {
  like.type = type;
  like.shape[like.rank - 1] = row_size;
  return like;
}

fatattn_tensor lse_for(fatattn_tensor out) {
  out.type = FATATTN_F32;
  --out.rank;
  return out;
}

// The caller's `out`, already in `field`, or else a new array like `wanted`.
nb::object result_in(Call& call, Object out, fatattn_tensor& field, const fatattn_tensor& wanted) {
  return out.is_none() ? call.allocate(field = wanted) : nb::borrow(out);
}

nb::object attention(Object q, Object k, Object v, bool causal, Object scale, Object window_left,
                     Object window_right, Object softcap, Object sinks, Object alibi_slopes,
                     Object mask, Object cu_seqlens_q, Object max_seqlen_q, Object cu_seqlens_k,
                     Object max_seqlen_k, Object kv_lens, Object page_table, int k_format,
                     int v_format, Object k_scale, Object v_scale, bool return_lse, Object out,
                     Object workspace, Object options) {
  Call call("q", q, options);
  fatattn_attention_args args{};
  args.q = call.lead();
  args.k = call.input("k", k);
  args.v = call.input("v", v);
  args.sinks = call.optional("sinks", sinks);
  args.alibi_slopes = call.optional("alibi_slopes", alibi_slopes);
  args.mask = call.optional("mask", mask);
  args.cu_seqlens_q = call.optional("cu_seqlens_q", cu_seqlens_q);
  args.cu_seqlens_k = call.optional("cu_seqlens_k", cu_seqlens_k);
  args.kv_lens = call.optional("kv_lens", kv_lens);
  args.page_table = call.optional("page_table", page_table);
  read_out(call, out, args);
  args.causal = causal;
  if (read("scale", scale, args.scale)) args.present |= FATATTN_HAS_SCALE;
  if (read("window[0]", window_left, args.window_left)) args.present |= FATATTN_HAS_WINDOW_LEFT;
  if (read("window[1]", window_right, args.window_right)) args.present |= FATATTN_HAS_WINDOW_RIGHT;
  read("softcap", softcap, args.softcap);
  read("max_seqlen_q", max_seqlen_q, args.max_seqlen_q);
  read("max_seqlen_k", max_seqlen_k, args.max_seqlen_k);
  read_formats(call, args, k_format, v_format, k_scale, v_scale);
  if (!call.plan("attention", fatattn_attention_query, args)) return call.explanation();

  nb::object result =
      result_in(call, out, args.out, with_rows(args.q, args.q.type, channels_of(args.v, v_format)));
  if (return_lse) result = nb::make_tuple(result, call.allocate(args.lse = lse_for(args.out)));
  call.run(fatattn_attention, args, workspace);
  return result;
}

nb::object mla(Object q, Object cache, Object scale, Object q_rope, Object k_rope, Object v_dim,
               bool causal, Object cu_seqlens_q, Object max_seqlen_q, Object kv_lens,
               Object page_table, Object indices, Object index_lens, Object sinks, int cache_format,
               Object cache_scale, Object extra_cache, Object extra_indices,
               Object extra_index_lens, bool return_lse, Object max_scores, Object keys_lse,
               Object out, Object workspace, Object options) {
  Call call("q", q, options);
  fatattn_mla_args args{};
  args.q = call.lead();
  args.cache = call.input("cache", cache);
  args.q_rope = call.optional("q_rope", q_rope);
  args.k_rope = call.optional("k_rope", k_rope);
  args.cu_seqlens_q = call.optional("cu_seqlens_q", cu_seqlens_q);
  args.kv_lens = call.optional("kv_lens", kv_lens);
  args.page_table = call.optional("page_table", page_table);
  args.indices = call.optional("indices", indices);
  args.index_lens = call.optional("index_lens", index_lens);
  args.sinks = call.optional("sinks", sinks);
  args.extra_cache = call.optional("extra_cache", extra_cache);
  args.extra_indices = call.optional("extra_indices", extra_indices);
  args.extra_index_lens = call.optional("extra_index_lens", extra_index_lens);
  if (!max_scores.is_none()) args.max_scores = call.output("max_scores", max_scores);
  if (!keys_lse.is_none()) args.keys_lse = call.output("keys_lse", keys_lse);
  read_cache_format(call, args, cache_format, cache_scale);
  read_out(call, out, args);
  args.causal = causal;
  if (read("scale", scale, args.scale)) args.present |= FATATTN_HAS_SCALE;
  args.v_dim = number<int64_t>("v_dim", v_dim, "an integer");
  if (args.v_dim == 0) throw nb::value_error("v_dim is 0; it must be at least 1");
  read("max_seqlen_q", max_seqlen_q, args.max_seqlen_q);
  if (!call.plan("mla", fatattn_mla_query, args)) return call.explanation();

  nb::object result = result_in(call, out, args.out, with_rows(args.q, args.q.type, args.v_dim));
  if (return_lse) result = nb::make_tuple(result, call.allocate(args.lse = lse_for(args.out)));
  call.run(fatattn_mla, args, workspace);
  return result;
}

nb::object append_latent(Object x, Object cache, Object slots, Object k_rope, int cache_format,
                         Object cache_scale, Object options) {
  Call call("x", x, options);
  fatattn_append_latent_args args{};
  args.x = call.lead();
  args.cache = call.output("cache", cache);
  args.slots = call.input("slots", slots);
  args.k_rope = call.optional("k_rope", k_rope);
  read_cache_format(call, args, cache_format, cache_scale);
  if (!call.plan("append_latent", fatattn_append_latent_query, args)) return call.explanation();
  call.run(fatattn_append_latent, args);
  return nb::none();
}

nb::object select_keys(Object q, Object weights, Object pool, Object top, Object page_table,
                       Object kv_lens, Object cu_seqlens_q, Object max_seqlen_q, Object out,
                       Object workspace, Object options) {
  Call call("q", q, options);
  fatattn_select_keys_args args{};
  args.q = call.lead();
  args.weights = call.input("weights", weights);
  args.pool = call.input("pool", pool);
  args.page_table = call.input("page_table", page_table);
  args.kv_lens = call.input("kv_lens", kv_lens);
  args.cu_seqlens_q = call.optional("cu_seqlens_q", cu_seqlens_q);
  if (!out.is_none()) args.out = call.output("out", out);
  args.top = number<int64_t>("top", top, "an integer");
  read("max_seqlen_q", max_seqlen_q, args.max_seqlen_q);
  if (!call.plan("select_keys", fatattn_select_keys_query, args)) return call.explanation();

  nb::object result =
      result_in(call, out, args.out, with_rows(args.weights, FATATTN_I32, args.top));
  call.run(fatattn_select_keys, args, workspace);
  return result;
}

nb::object kda(Object q, Object k, Object v, Object g, Object beta, Object scale, Object a_log,
               Object dt_bias, Object lower_bound, bool beta_logits, bool normalize_qk,
               Object initial_state, Object final_state, Object state_indices, Object accepted,
               Object cu_seqlens, Object max_seqlen, Object out, Object workspace, Object options) {
  Call call("q", q, options);
  fatattn_kda_args args{};
  args.q = call.lead();
  args.k = call.input("k", k);
  args.v = call.input("v", v);
  args.g = call.input("g", g);
  args.beta = call.input("beta", beta);
  args.a_log = call.optional("a_log", a_log);
  args.dt_bias = call.optional("dt_bias", dt_bias);
  args.initial_state = call.optional("initial_state", initial_state);
  args.state_indices = call.optional("state_indices", state_indices);
  args.accepted = call.optional("accepted", accepted);
  args.cu_seqlens = call.optional("cu_seqlens", cu_seqlens);
  if (!final_state.is_none()) args.final_state = call.output("final_state", final_state);
  read_out(call, out, args);
  args.beta_logits = beta_logits;
  args.normalize_qk = normalize_qk;
  if (read("scale", scale, args.scale)) args.present |= FATATTN_HAS_SCALE;
  if (read("lower_bound", lower_bound, args.lower_bound)) args.present |= FATATTN_HAS_LOWER_BOUND;
  read("max_seqlen", max_seqlen, args.max_seqlen);
  if (!call.plan("kda", fatattn_kda_query, args)) return call.explanation();

  const int64_t sequences = cu_seqlens.is_none() ? args.q.shape[0] : args.cu_seqlens.shape[0] - 1;
  const fatattn_tensor states{
      nullptr, FATATTN_F32, 4, {sequences, args.v.shape[2], args.v.shape[3], args.q.shape[3]}, {}};
  const nb::object result = result_in(call, out, args.out, args.v);
  const nb::object state = result_in(call, final_state, args.final_state, states);
  call.run(fatattn_kda, args, workspace);
  return nb::make_tuple(result, state);
}

nb::object short_conv(Object x, Object weight, Object state, Object bias, Object state_indices,
                      Object has_state, Object accepted, Object cu_seqlens, int activation,
                      Object out, Object options) {
  Call call("x", x, options);
  fatattn_short_conv_args args{};
  args.x = call.lead();
  args.weight = call.input("weight", weight);
  if (!state.is_none()) args.state = call.output("state", state);
  args.bias = call.optional("bias", bias);
  args.state_indices = call.optional("state_indices", state_indices);
  args.has_state = call.optional("has_state", has_state);
  args.accepted = call.optional("accepted", accepted);
  args.cu_seqlens = call.optional("cu_seqlens", cu_seqlens);
  args.activation = activation;
  read_out(call, out, args);
  if (!call.plan("short_conv", fatattn_short_conv_query, args)) return call.explanation();

  nb::object result = result_in(call, out, args.out, args.x);
  call.run(fatattn_short_conv, args);
  return result;
}

nb::object gated_norm(Object x, Object gate, Object weight, int activation, Object eps, Object out,
                      Object options) {
  Call call("x", x, options);
  fatattn_gated_norm_args args{};
  args.x = call.lead();
  args.gate = call.input("gate", gate);
  args.weight = call.input("weight", weight);
  if (!out.is_none()) args.out = call.output("out", out);
  args.activation = activation;
  if (read("eps", eps, args.eps)) args.present |= FATATTN_HAS_EPS;
  if (!call.plan("gated_norm", fatattn_gated_norm_query, args)) return call.explanation();

  nb::object result = result_in(call, out, args.out, args.x);
  call.run(fatattn_gated_norm, args);
  return result;
}

nb::object append_kv(Object k, Object v, Object k_cache, Object v_cache, Object slots, int k_format,
                     int v_format, Object k_scale, Object v_scale, Object q, Object positions,
                     Object cos, Object sin, bool interleaved, Object q_norm, Object k_norm,
                     Object eps, Object options) {
  Call call("k", k, options);
  fatattn_append_kv_args args{};
  args.k = call.lead();
  args.v = call.input("v", v);
  args.k_cache = call.output("k_cache", k_cache);
  args.v_cache = call.output("v_cache", v_cache);
  args.slots = call.input("slots", slots);
  if (!q.is_none()) args.q = call.output("q", q);
  args.positions = call.optional("positions", positions);
  args.cos = call.optional("cos", cos);
  args.sin = call.optional("sin", sin);
  args.q_norm = call.optional("q_norm", q_norm);
  args.k_norm = call.optional("k_norm", k_norm);
  args.interleaved = interleaved;
  if (read("eps", eps, args.eps)) args.present |= FATATTN_HAS_EPS;
  read_formats(call, args, k_format, v_format, k_scale, v_scale);
  if (!call.plan("append_kv", fatattn_append_kv_query, args)) return call.explanation();
  call.run(fatattn_append_kv, args);
  return nb::none();
}

nb::object quantize(Object x, int format, Object out, Object options) {
  Call call("x", x, options);
  fatattn_quantize_args args{};
  args.values = call.lead();
  args.format = format;
  if (!out.is_none()) args.stored = call.output("out", out);
  if (!call.plan("quantize", fatattn_quantize_query, args)) return call.explanation();

  const int64_t channels = channels_of(args.values, 0);
  const bool is_block = fatattn_row_bytes(format, 1) < 0;
  nb::object result =
      result_in(call, out, args.stored,
                is_block ? with_rows(args.values, FATATTN_U8, fatattn_row_bytes(format, channels))
                         : with_rows(args.values, format, channels));
  call.run(fatattn_quantize, args);
  return result;
}

nb::object dequantize(Object blocks, int format, int type, Object out, Object options) {
  Call call("blocks", blocks, options);
  fatattn_quantize_args args{};
  args.stored = call.lead();
  args.format = format;
  if (!out.is_none()) args.values = call.output("out", out);
  if (type && args.values.type && type != args.values.type) {
    throw nb::type_error("dtype differs from the type of out");
  }
  if (!call.plan("dequantize", fatattn_dequantize_query, args)) return call.explanation();

  nb::object result = result_in(
      call, out, args.values,
      with_rows(args.stored, type ? type : FATATTN_F32, channels_of(args.stored, format)));
  call.run(fatattn_dequantize, args);
  return result;
}

std::vector<fatattn_tensor> read_stacks(Call& call, const char* name, const nb::list& arrays,
                                        bool are_stacks) {
  std::vector<fatattn_tensor> stacks;
  for (const Object array : arrays) {
    fatattn_tensor& stack = stacks.emplace_back(call.input(name, array));
    if (are_stacks || stack.rank == FATATTN_MAX_RANK) continue;  // too many axes either way
    std::copy_backward(stack.shape, stack.shape + stack.rank, stack.shape + stack.rank + 1);
    std::copy_backward(stack.strides, stack.strides + stack.rank, stack.strides + stack.rank + 1);
    stack.shape[0] = 1;
    ++stack.rank;
  }
  return stacks;
}

// The lists have the same, non-zero length.
nb::object merge(nb::list outs, nb::list lses, bool are_stacks, Object out, Object options) {
  const nb::object first = outs[0];
  Call call("outs", first, options);
  const auto out_stacks = read_stacks(call, "outs", outs, are_stacks);
  const auto lse_stacks = read_stacks(call, "lses", lses, are_stacks);
  fatattn_merge_args args{};
  args.outs = out_stacks.data();
  args.lses = lse_stacks.data();
  args.count = int64_t(std::min(out_stacks.size(), lse_stacks.size()));
  if (!out.is_none()) args.out = call.output("out", out);
  if (!call.plan("merge", fatattn_merge_query, args)) return call.explanation();

  fatattn_tensor part = out_stacks[0];
  std::copy(part.shape + 1, part.shape + part.rank, part.shape);
  --part.rank;
  const nb::object result = result_in(call, out, args.out, part);
  const nb::object lse = call.allocate(args.lse = lse_for(part));
  call.run(fatattn_merge, args);
  return nb::make_tuple(result, lse);
}

const char* info() {
  const char* json = nullptr;
  check(fatattn_info(&json));
  return json;
}

nb::object open_call_log() {
  fatattn_call_log* log = nullptr;
  check(fatattn_call_log_open(&log));
  return nb::capsule(log, [](void* opened) noexcept {
    fatattn_call_log_close(static_cast<fatattn_call_log*>(opened));
  });
}

// The table, and the JSON.
nb::object read_call_log(nb::capsule log) {
  const char *table, *json;
  check(fatattn_call_log_read(static_cast<fatattn_call_log*>(log.data()), &table, &json));
  return nb::make_tuple(table, json);
}

// nanobind refuses None unless each argument is marked as taking it.
template <class Result, class... Arguments>
void define(nb::module_& module, const char* name, Result (*function)(Arguments...)) {
  module.def(name, function, (static_cast<void>(sizeof(Arguments)), nb::arg().none())...);
}

}  // namespace
}  // namespace bindings

NB_MODULE(_native, module) {
  using namespace bindings;
  define(module, "attention", attention);
  define(module, "mla", mla);
  define(module, "append_latent", append_latent);
  define(module, "select_keys", select_keys);
  define(module, "kda", kda);
  define(module, "short_conv", short_conv);
  define(module, "gated_norm", gated_norm);
  define(module, "append_kv", append_kv);
  define(module, "quantize", quantize);
  define(module, "dequantize", dequantize);
  define(module, "merge", merge);
  define(module, "open_call_log", open_call_log);
  define(module, "read_call_log", read_call_log);
  define(module, "info", info);
  define(module, "version", fatattn_version);
}
