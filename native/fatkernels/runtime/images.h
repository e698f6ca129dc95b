// The compiled images of a kernel group, and which of them a GPU can load.
#pragma once

#include <string>
#include <vector>

#include "fatkernels/runtime/device.h"

namespace fk {

struct Image {
  int sm;
  char suffix;  // 'a' for one chip, 'f' for one family, or zero
  bool is_ptx;

  std::string name() const;  // sm_90a, or compute_80 for PTX
};

using Images = std::vector<Image>;

// Reads the build system's form: "80-real 90a-real 90-virtual".
Images parse_images(const char* text);

std::string names_of(const Images& images);

// The image that the driver will choose, or null if there is none.
const Image* loadable_image(const Images& images, const Device& device);

}  // namespace fk
