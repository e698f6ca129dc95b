#include "fatkernels/runtime/error.h"
#include "fatkernels/runtime/gpu.h"

namespace fatattn::gpu {
namespace {

[[noreturn]] void fail_without_cuda() {
  fail(FATATTN_ERROR_NO_KERNEL, "this build of fatattn is for the CPU alone (CUDA_ARCHS=none). ",
       "Rebuild it with your GPU in CUDA_ARCHS.");
}

}  // namespace

int device_count() { fail_without_cuda(); }
const Device& device(int) { fail_without_cuda(); }
int driver_version() { return 0; }
int runtime_version() { return 0; }
TensorMap map_rows(const Rows&, int64_t, int64_t, int, int) { fail_without_cuda(); }

Stream::Stream(int, void*, bool) { fail_without_cuda(); }
Stream::~Stream() = default;
void Stream::launch(const Launch&, const void*) { fail_without_cuda(); }
void Stream::launch(Group, int, const Tcgen05Params&) { fail_without_cuda(); }
void Stream::read(void*, const void*, size_t) { fail_without_cuda(); }

Probe::Probe() { fail_without_cuda(); }
Probe::~Probe() = default;
bool Probe::is_captured(void*) { fail_without_cuda(); }
void Probe::reset(void*, size_t) { fail_without_cuda(); }
void Probe::start() { fail_without_cuda(); }
void Probe::stop() { fail_without_cuda(); }
void Probe::copy(size_t, const void*, size_t) { fail_without_cuda(); }
void Probe::seal() { fail_without_cuda(); }
bool Probe::has_finished() const { fail_without_cuda(); }
std::optional<double> Probe::microseconds() const { fail_without_cuda(); }

}  // namespace fatattn::gpu
