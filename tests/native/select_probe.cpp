// Runs the selector for a made-up build and card, and prints the decision or the error.
//   select_probe sm=86 decode_mma="80-real 80-virtual" cache_simt=... [queries=1 dim=128 strict=1
//   ...]
#include <iostream>
#include <map>

#include "fatkernels/runtime/driver_errors.h"
#include "ops/attention/decision.h"
#include "ops/attention/mla/tcgen05_params.h"
#include "ops/kda/decision.h"

using namespace fatattn;

namespace {

// A joined cache, in a pool of 1000 pages unless `page_size` is zero.
void make_latent(AttentionProblem& problem, int heads, int page_size) {
  const RowLayout layout{problem.q.layout.format, 16, 576, 2, 0};
  problem.is_latent = true;
  problem.heads = problem.group = heads;
  problem.kv_heads = 1;
  problem.page_table.is_given = page_size;
  problem.page_size = page_size;
  problem.pages = page_size ? 1000 : 0;
  problem.q = {nullptr, problem.batch > 1 ? heads * 1152 : 0, 0, 1152, layout};
  problem.k = {nullptr, (page_size ? page_size : problem.max_keys) * 1152,
               page_size == 1 ? 0 : 1152, 0, layout};
  problem.v = problem.k;
  problem.v.layout.channels = 512;
}

// What CUTLASS would be told, in elements.
void print_strides(const Selection<AttentionKernel>& selection) {
  if (selection.kernel->tier != Tier::kTcgen05) return;
  const Tcgen05Config* config = &selection.plan.get<Tcgen05State>().config;
  for (const Tcgen05Array& array : {config->q, config->q_rope, config->cache, config->k_rope}) {
    std::cout << reinterpret_cast<uintptr_t>(array.data) / 2 << '+' << array.row_stride << 'x'
              << array.outer_stride << ' ';
  }
  std::cout << "table " << config->table_width << '\n';
}

}  // namespace

int main(int count, char** words) {
  std::map<std::string, std::string> settings;
  for (int i = 1; i < count; ++i) {
    const std::string word = words[i];
    settings[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  const auto number = [&](const char* name, int otherwise) {
    return settings.count(name) ? std::stoi(settings[name]) : otherwise;
  };

#define FAT_ABSENT_GROUP(name)                                                \
  KernelGroup{#name, settings["unverified"].find(#name) == std::string::npos, \
              parse_images(settings[#name].c_str())},
#define FAT_BUILT_GROUP(name, verified, images) FAT_ABSENT_GROUP(name)
  const Build build{{
#include "kernel_groups.inc"
                    },
                    parse_images(settings["cache_simt"].c_str())};

  Device device = typical_device(number("sm", 90));
  if (settings.count("name")) device.name = settings["name"];
  device.runs_only_ptx = number("ptx_only", 0);
  device.driver = number("driver", 0);
  Options options;
  options.tier = Tier(number("tier", 0));
  options.as_arch = number("as_arch", 0);
  options.splits = number("splits", 0);
  options.strict = number("strict", 0);
  options.allow_unverified = number("allow_unverified", 0);

  AttentionProblem problem{};
  const Type type = Type(number("type", FATATTN_BF16));
  problem.q.layout = {type, 16, number("dim", 128), element_bytes(type), 0};
  problem.q.token_stride = 4096;
  problem.k = problem.v = problem.q;
  problem.k_scale.uniform = problem.v_scale.uniform = 1;
  problem.batch = number("batch", 4);
  problem.max_queries = problem.likely_queries = number("queries", 1);
  problem.max_keys = problem.window_left = number("keys", 4096);
  problem.likely_keys = number("likely_keys", int(problem.max_keys));
  problem.heads = 32;
  problem.kv_heads = 8;
  problem.group = 4;

  if (const int heads = number("mla_heads", 0)) make_latent(problem, heads, number("page", 64));
  problem.scale = float(number("scale", 1));
  problem.k.token_stride *= number("step", 1);

  KdaProblem kda{};
  kda.q = kda.k = kda.v = kda.g = problem.q;
  kda.g.layout.format = Type(number("gate_type", int(type)));
  kda.batch = kda.group = kda.knows_longest = 1;
  kda.heads = number("kda_heads", 0);
  kda.max_tokens = kda.likely_tokens = kda.total_tokens = 8192;

  try {
    check_driver_version(number("driver", 13000), 13000);
    const TunedTarget target(build, device, options);
    if (kda.heads) {
      std::cout << KdaDecision(kda, target).explain(kda, target);
    } else {
      const AttentionDecision decision(problem, target);
      std::cout << decision.explain(problem, target);
      print_strides(decision.parts[0].selection);
    }
  } catch (const Error& error) {
    std::cout << "error: " << error.message << '\n';
  }
}
