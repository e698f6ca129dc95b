#include "fatkernels/runtime/images.h"

#include <cstdlib>
#include <cstring>
#include <tuple>

#include "fatkernels/runtime/error.h"

namespace fk {
namespace {

// Their machine code runs only on the very chip, and they run no other chip's. Orin joined the rest
// of its generation in CUDA 13.2.
bool is_tegra(int sm, int driver) {
  return sm == 53 || sm == 62 || sm == 72 || sm == 101 || (sm == 87 && driver < 13020);
}

bool runs_on(const Image& image, const Device& device) {
  if (image.sm > device.sm) return false;
  if (image.is_ptx) return true;
  if (device.runs_only_ptx || image.sm / 10 != device.sm / 10) return false;
  return image.sm == device.sm ||
         !(image.suffix == 'a' || is_tegra(image.sm, 0) || is_tegra(device.sm, device.driver));
}

}  // namespace

std::string Image::name() const {
  return concat(is_ptx ? "compute_" : "sm_", sm, std::string(suffix != 0, suffix));
}

Images parse_images(const char* text) {
  Images images;
  for (char* rest; const int sm = int(std::strtol(text, &rest, 10));
       text = rest + std::strcspn(rest, " ")) {
    const char suffix = *rest == '-' ? '\0' : *rest++;
    images.push_back({sm, suffix, std::strncmp(rest, "-virtual", 8) == 0});
  }
  return images;
}

std::string names_of(const Images& images) {
  std::string names;
  for (const Image& image : images) names += concat(names.empty() ? "" : ", ", image.name());
  return names;
}

const Image* loadable_image(const Images& images, const Device& device) {
  const auto rank = [](const Image& image) { return std::tuple(!image.is_ptx, image.sm); };
  const Image* best = nullptr;
  for (const Image& image : images) {
    if (!image.is_ptx && image.sm == device.sm && !device.runs_only_ptx) return &image;
    if (runs_on(image, device) && (!best || rank(image) > rank(*best))) best = &image;
  }
  return best;
}

}  // namespace fk
