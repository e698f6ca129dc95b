// A range for Nsight. With no profiler attached, it costs one test of a pointer.
#pragma once

#ifdef FATATTN_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

namespace fatattn {

struct TraceRange {
#ifdef FATATTN_NVTX
  explicit TraceRange(const char* name) {
    nvtxEventAttributes_t attributes{};
    attributes.version = NVTX_VERSION;
    attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
    attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
    attributes.message.ascii = name;
    nvtxDomainRangePushEx(domain(), &attributes);
  }
  ~TraceRange() { nvtxDomainRangePop(domain()); }

  static nvtxDomainHandle_t domain() {
    static const nvtxDomainHandle_t handle = nvtxDomainCreateA("fatattn");
    return handle;
  }
#else
  explicit TraceRange(const char*) {}
#endif
};

}  // namespace fatattn
