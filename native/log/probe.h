// Measures one call on its stream, without making the host wait.
#pragma once

#include <cstddef>
#include <optional>

#include "fatkernels/runtime/gpu.h"

namespace fatattn {

// Its GPU must be current. No failure of a probe fails a call: it only leaves the call untimed.
class Probe final : public fk::gpu::LaunchObserver {
 public:
  Probe();
  ~Probe();
  Probe(const Probe&) = delete;
  Probe& operator=(const Probe&) = delete;

  static bool is_captured(void* stream);

  // Makes it ready for a call, with room for so many copied bytes.
  void reset(void* stream, size_t bytes);

  // In this order. The first launch starts the clock.
  void before_launch() override;
  void stop();
  void copy(size_t offset, const void* device_memory, size_t bytes);
  void seal();

  bool has_finished() const;

  // Waits. Gives nothing if the probe failed.
  std::optional<double> microseconds() const;
  const char* copied() const { return static_cast<const char*>(host_); }

 private:
  void *started_ = nullptr, *stopped_ = nullptr, *sealed_ = nullptr;  // events
  void *stream_ = nullptr, *host_ = nullptr;
  size_t capacity_ = 0;
  bool has_started_ = false, has_failed_ = false;
};

}  // namespace fatattn
