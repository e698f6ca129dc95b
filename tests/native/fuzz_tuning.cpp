// Any bytes are a tuning file or a refusal that names it.
#include <cstdlib>

#include "fatkernels/runtime/error.h"
#include "tuning/tuning_file.h"

using namespace fatattn;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    const TuningFile file =
        parse_tuning("fuzzed.json", {reinterpret_cast<const char*>(data), size});
    Device card = typical_device(90);
    card.is_typical = size % 2;
    file.for_card(card);
  } catch (const Error& error) {
    if (error.message.find("fuzzed.json") == std::string::npos) std::abort();
  }
  return 0;
}
