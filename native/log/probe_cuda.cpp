#include <cuda_runtime_api.h>

#include "log/probe.h"

namespace fatattn {
namespace {

// While any stream is being captured, CUDA otherwise refuses queries and allocations, and spoils
// that capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() {
    cudaThreadExchangeStreamCaptureMode(&mode_);
    cudaGetLastError();
  }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

cudaEvent_t event(void* handle) { return static_cast<cudaEvent_t>(handle); }

bool fails_to_record(void* handle, void* stream) {
  const RelaxedCapture relaxed;
  return cudaEventRecord(event(handle), static_cast<cudaStream_t>(stream)) != cudaSuccess;
}

}  // namespace

Probe::Probe() {
  const RelaxedCapture relaxed;
  for (void** handle : {&started_, &stopped_, &sealed_}) {
    cudaEvent_t created = nullptr;
    cudaEventCreate(&created);
    *handle = created;
  }
}

Probe::~Probe() {
  const RelaxedCapture relaxed;
  for (void* handle : {started_, stopped_, sealed_}) cudaEventDestroy(event(handle));
  cudaFreeHost(host_);
}

bool Probe::is_captured(void* stream) {
  cudaStreamCaptureStatus status;
  return cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status) != cudaSuccess ||
         status != cudaStreamCaptureStatusNone;
}

void Probe::reset(void* stream, size_t bytes) {
  stream_ = stream;
  has_started_ = has_failed_ = false;
  if (bytes <= capacity_) return;
  const RelaxedCapture relaxed;
  const size_t generous = 2 * bytes + 4096;  // freeing synchronises, so it must be rare
  if (host_) cudaFreeHost(host_);
  has_failed_ = cudaMallocHost(&host_, generous) != cudaSuccess;
  if (has_failed_) host_ = nullptr;
  capacity_ = has_failed_ ? 0 : generous;
}

void Probe::before_launch() {
  if (!has_started_) has_failed_ |= fails_to_record(started_, stream_);
  has_started_ = true;
}

void Probe::stop() {
  before_launch();
  has_failed_ |= fails_to_record(stopped_, stream_);
}

void Probe::copy(size_t offset, const void* device_memory, size_t bytes) {
  const RelaxedCapture relaxed;
  has_failed_ = has_failed_ || cudaMemcpyAsync(static_cast<char*>(host_) + offset, device_memory,
                                               bytes, cudaMemcpyDeviceToHost,
                                               static_cast<cudaStream_t>(stream_)) != cudaSuccess;
}

void Probe::seal() { has_failed_ |= fails_to_record(sealed_, stream_); }

bool Probe::has_finished() const {
  const RelaxedCapture relaxed;
  return cudaEventQuery(event(sealed_)) != cudaErrorNotReady;
}

std::optional<double> Probe::microseconds() const {
  const RelaxedCapture relaxed;
  float milliseconds;
  if (has_failed_ || cudaEventSynchronize(event(sealed_)) != cudaSuccess ||
      cudaEventElapsedTime(&milliseconds, event(started_), event(stopped_)) != cudaSuccess) {
    return std::nullopt;
  }
  return 1000.0 * milliseconds;
}

}  // namespace fatattn
