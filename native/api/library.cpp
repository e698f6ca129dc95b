// Entry points about the library itself.
#include <nlohmann/json.hpp>

#include "api/entry.h"
#include "api/options.h"
#include "tuning/tuned_target.h"

namespace fatattn {
namespace {

using Json = nlohmann::ordered_json;

// The message that `work` fails with, or null.
template <class Work>
Json problem_of(Work work) {
  try {
    work();
    return nullptr;
  } catch (const Error& error) {
    return error.message;
  }
}

Json describe_groups() {
  Json groups;
  for (const KernelGroup& group : this_build().groups) {
    Json images = Json::array();
    for (const Image& image : group.images) images.push_back(image.name());
    groups[group.name] = {{"images", images}, {"verified", group.is_verified}};
  }
  return groups;
}

Json describe_tuning_file(const std::string& path) {
  if (path.empty()) return nullptr;
  Json gpus = Json::array();
  const Json problem = problem_of([&] {
    for (const TunedGpu& gpu : read_tuning(path).gpus) {
      gpus.push_back({{"name", gpu.name},
                      {"sm", gpu.sm},
                      {"multiprocessors", gpu.multiprocessors},
                      {"rows", gpu.rows.size()}});
    }
  });
  return {{"path", path}, {"gpus", gpus}, {"problem", problem}};
}

Json describe_device(int ordinal, const std::string& tuning_file) {
  const Device& device = gpu::device(ordinal);
  Json loadable = Json::object();
  for (const KernelGroup& group : this_build().groups) {
    if (const Image* image = loadable_image(group.images, device))
      loadable[group.name] = image->name();
  }
  std::string tuning = built_in_tuning(device.sm, device.name);
  const Json problem = problem_of([&] {
    Target(this_build(), device, {});
    if (tuning_file.empty()) return;
    const size_t rows = load_tuning(tuning_file).for_card(device)->rows.size();
    tuning = concat(rows, " row(s) of ", tuning_file, "; for other shapes, the ", tuning);
  });
  return {{"ordinal", ordinal},
          {"name", device.name},
          {"sm", device.sm},
          {"multiprocessors", device.multiprocessors},
          {"shared_memory", device.shared_bytes_per_block},
          {"tuning", tuning},
          {"images", loadable},
          {"problem", problem}};
}

std::string describe_library() {
  const std::string tuning_file = tuning_file_setting();
  Json devices = Json::array();
  const Json problem = problem_of([&] {
    for (int ordinal = 0; ordinal < gpu::device_count(); ++ordinal) {
      devices.push_back(describe_device(ordinal, tuning_file));
    }
  });
  const Json info{{"version", FATATTN_VERSION},
                  {"cuda_runtime", gpu::runtime_version()},
                  {"cuda_driver", gpu::driver_version()},
                  {"groups", describe_groups()},
                  {"tuning_file", describe_tuning_file(tuning_file)},
                  {"devices", devices},
                  {"problem", problem}};
  return info.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace
}  // namespace fatattn

using namespace fatattn;

const char* fatattn_last_error(void) { return last_error(); }

const char* fatattn_version(void) { return FATATTN_VERSION; }

fatattn_status fatattn_info(const char** json) {
  return guarded([&] {
    if (!json) bad_value("json is null");
    thread_local std::string text;
    text = describe_library();
    *json = text.c_str();
  });
}

void fatattn_set_log_callback(fatattn_log_callback callback, void* user_data) {
  guarded([&] { set_log_callback(callback, user_data); });
}
