// Entry points about the library itself.
#include "api/entry.h"
#include "dispatch/run.h"

namespace fatattn {
namespace {

thread_local char last_error[1024] = "";

std::string quoted(const std::string& text) {
  std::string json = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') json += '\\';
    json += c >= ' ' && c <= '~' ? c : '?';
  }
  return json + '"';
}

void add_item(std::string& list, const std::string& item) {
  list += concat(list.empty() ? "" : ", ", item);
}

std::string describe_groups() {
  std::string groups;
  for (const KernelGroup& group : this_build().groups) {
    std::string images;
    for (const Image& image : group.images) add_item(images, quoted(image.name()));
    add_item(groups, concat(quoted(group.name), ": {\"images\": [", images,
                            "], \"verified\": ", group.is_verified ? "true" : "false", "}"));
  }
  return groups;
}

std::string describe_device(int ordinal) {
  const Device& device = gpu::device(ordinal);
  std::string loadable, problem = "null";
  for (const KernelGroup& group : this_build().groups) {
    if (const Image* image = loadable_image(group.images, device)) {
      add_item(loadable, concat(quoted(group.name), ": ", quoted(image->name())));
    }
  }
  try {
    Target(this_build(), device, {});
  } catch (const Error& error) {
    problem = quoted(error.message);
  }
  const Tuning& tuning = tuning_for(device.sm);
  return concat("{\"ordinal\": ", ordinal, ", \"name\": ", quoted(device.name),
                ", \"sm\": ", device.sm, ", \"multiprocessors\": ", device.multiprocessors,
                ", \"shared_memory\": ", device.shared_bytes_per_block,
                ", \"tuning\": ", quoted(concat("sm_", tuning.sm, " row, ", tuning.origin)),
                ", \"images\": {", loadable, "}, \"problem\": ", problem, "}");
}

std::string describe_library() {
  std::string devices, problem = "null";
  try {
    for (int ordinal = 0; ordinal < gpu::device_count(); ++ordinal) {
      add_item(devices, describe_device(ordinal));
    }
  } catch (const Error& error) {
    problem = quoted(error.message);
  }
  return concat("{\"version\": \"" FATATTN_VERSION "\", \"cuda_runtime\": ", gpu::runtime_version(),
                ", \"cuda_driver\": ", gpu::driver_version(), ", \"groups\": {", describe_groups(),
                "}, \"devices\": [", devices, "], \"problem\": ", problem, "}");
}

}  // namespace

fatattn_status record_error(fatattn_status status, const char* message) noexcept {
  std::snprintf(last_error, sizeof(last_error), "%s", message);
  return status;
}

}  // namespace fatattn

using namespace fatattn;

const char* fatattn_last_error(void) { return last_error; }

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
