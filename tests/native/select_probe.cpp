// Runs the selector for a made-up build and card, and prints the decision or the error.
//   select_probe sm=86 decode_mma="80-real 80-virtual" cache_simt=... [queries=1 dim=128 strict=1
//   ...]
#include <iostream>
#include <map>

#include "dispatch/driver_errors.h"
#include "dispatch/explain.h"

using namespace fatattn;

int main(int count, char** words) {
  std::map<std::string, std::string> settings;
  for (int i = 1; i < count; ++i) {
    const std::string word = words[i];
    settings[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  const auto number = [&](const char* name, int otherwise) {
    return settings.count(name) ? std::stoi(settings[name]) : otherwise;
  };

#define FAT_ABSENT_GROUP(name)                                                               \
  KernelGroup{#name, settings["unverified"] != #name, parse_images(settings[#name].c_str()), \
              nullptr},
#define FAT_BUILT_GROUP(name, verified, images) FAT_ABSENT_GROUP(name)
  const Build build{{
#include "kernel_groups.inc"
  }};

  Device device = typical_device(number("sm", 90));
  device.runs_only_ptx = number("ptx_only", 0);
  Options options;
  options.tier = Tier(number("tier", 0));
  options.as_arch = number("as_arch", 0);
  options.strict = number("strict", 0);
  options.allow_unverified = number("allow_unverified", 0);

  AttentionProblem problem{};
  const Type type = Type(number("type", FATATTN_BF16));
  problem.q.layout = {type, 16, number("dim", 128), element_bytes(type), 0};
  problem.q.token_stride = 4096;
  problem.k = problem.v = problem.q;
  problem.batch = 4;
  problem.max_queries = number("queries", 1);
  problem.max_keys = problem.window_left = 4096;
  problem.heads = 32;
  problem.kv_heads = 8;
  problem.group = 4;

  KdaProblem kda{};
  kda.q = kda.k = kda.v = kda.g = problem.q;
  kda.g.layout.format = Type(number("gate_type", int(type)));
  kda.batch = kda.group = kda.knows_longest = 1;
  kda.heads = number("kda_heads", 0);
  kda.max_tokens = kda.total_tokens = 8192;

  try {
    check_driver_version(number("driver", 13000), 13000);
    const Target target(build, device, options);
    std::cout << (kda.heads ? explain(select_kda(kda, target), target)
                            : explain(select_attention(problem, target), target));
  } catch (const Error& error) {
    std::cout << "error: " << error.message << '\n';
  }
}
