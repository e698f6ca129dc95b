#include "fatkernels/runtime/error.h"
#include "fatkernels/runtime/gpu.h"

namespace fk::gpu {
namespace {

[[noreturn]] void fail_without_cuda() {
  fail(Status::kNoKernel, "this build of " FK_LIBRARY " is for the CPU alone (CUDA_ARCHS=none). ",
       "Rebuild it with your GPU in CUDA_ARCHS.");
}

}  // namespace

int device_count() { fail_without_cuda(); }
const Device& device(int) { fail_without_cuda(); }
int driver_version() { return 0; }
int runtime_version() { return 0; }
TensorMap map_for_tma(const TmaArray&, int) { fail_without_cuda(); }

Stream::Stream(int, void*, bool) { fail_without_cuda(); }
Stream::~Stream() = default;
void Stream::launch(const Launch&, const void*) { fail_without_cuda(); }
void Stream::launch_by_host(const Launch&, const void*) { fail_without_cuda(); }
void Stream::synchronize() { fail_without_cuda(); }
void Stream::read(void*, const void*, size_t) { fail_without_cuda(); }

}  // namespace fk::gpu
