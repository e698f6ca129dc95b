// route_probe [NAME=VALUE...]: builds a node as llama.cpp does, and routes it twice for a typical
// card. It prints who runs it, and ggml's log says why.
#include <cstdio>
#include <map>

#include "node.h"
#include "routing.h"

int main(int count, char** words) {
  std::map<std::string, std::string> given;
  for (int index = 1; index < count; ++index) {
    const std::string word = words[index];
    given[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  const auto number = [&](const char* name, int usual) {
    return given.count(name) ? std::stoi(given[name]) : usual;
  };
  const bool is_mla = number("mla", 0);
  const int dim = number("dim", is_mla ? 576 : 128), heads = 32, kv_heads = is_mla ? 1 : 8,
            keys = number("keys", 8192), queries = number("queries", 1),
            streams = number("streams", 1);
  const bool has_rows = number("rows", 0);

  ggml_context* context = ggml_init({1 << 20, nullptr, true});
  const auto cache = [&](const char* name) {
    int type = 0;
    while (ggml_type_name(ggml_type(type)) != (given.count(name) ? given[name] : "f16")) ++type;
    ggml_tensor* all = ggml_new_tensor_4d(context, ggml_type(type), dim, kv_heads, 2 * keys,
                                          has_rows ? 1 : streams);
    return ggml_view_4d(context, all, dim, keys, kv_heads, all->ne[3], all->nb[2], all->nb[1],
                        all->nb[3], number("offset", 0));
  };
  ggml_tensor* q = ggml_new_tensor_4d(context, GGML_TYPE_F32, dim, heads, queries, streams);
  ggml_tensor *k = cache("k"), *v = cache("v");
  if (is_mla) {
    ggml_tensor* source = number("apart", 0) ? v : k;
    v = ggml_view_4d(context, source, 512, keys, 1, k->ne[3], k->nb[1], k->nb[2], k->nb[3], 0);
  }
  ggml_tensor* node = ggml_flash_attn_ext_rows(
      context, ggml_permute(context, q, 0, 2, 1, 3), k, v,
      ggml_new_tensor_4d(context, GGML_TYPE_F16, keys, queries, number("mask_heads", 1), streams),
      has_rows ? ggml_new_tensor_2d(context, GGML_TYPE_I32, keys, streams) : nullptr, 0.1f,
      float(number("max_bias", 0)), float(number("softcap", 0)));
  ggml_prec_set_acc(node, GGML_PREC_F32);
  ggml_flash_attn_ext_set_n_kv_max(node, number("visible", 0));
  if (number("sinks", 0))
    ggml_flash_attn_ext_add_sinks(node, ggml_new_tensor_1d(context, GGML_TYPE_F32, heads));
  if (number("later_source", 0)) node->src[fatattn_ggml::kKnownSources] = q;
  node->op_params[fatattn_ggml::kKnownParameters] = number("later_parameter", 0);

  const fatattn_call card{
      FATATTN_DEVICE_CUDA_MODEL, number("sm", 90), nullptr, nullptr, 0, nullptr};
  for (int call = 0; call < 2; ++call) {
    const auto route = fatattn_ggml::route(*node, card, number("ggml_has_kernel", 1));
    log_once(route);
    if (call) std::puts(route.is_ours ? "fatattn" : "ggml");
  }
}
