// For a build without CUDA, in which no call gets as far as a stream.
#include <stdexcept>

#include "log/probe.h"

namespace fatattn {
namespace {

[[noreturn]] void fail_without_cuda() { throw std::logic_error("a probe needs CUDA"); }

}  // namespace

Probe::Probe() { fail_without_cuda(); }
Probe::~Probe() = default;
bool Probe::is_captured(void*) { fail_without_cuda(); }
void Probe::reset(void*, size_t) { fail_without_cuda(); }
void Probe::before_launch() { fail_without_cuda(); }
void Probe::stop() { fail_without_cuda(); }
void Probe::copy(size_t, const void*, size_t) { fail_without_cuda(); }
void Probe::seal() { fail_without_cuda(); }
bool Probe::has_finished() const { fail_without_cuda(); }
std::optional<double> Probe::microseconds() const { fail_without_cuda(); }

}  // namespace fatattn
