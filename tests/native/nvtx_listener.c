/* A profiler that prints NVTX's ranges. NVTX_INJECTION64_PATH loads it. */
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static nvtxDomainHandle_t create(const char* name) {
  printf("domain %s\n", name);
  return NULL;
}

static int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* event) {
  (void)domain;
  return printf("push %s\n", event->message.ascii);
}

static int pop(nvtxDomainHandle_t domain) {
  (void)domain;
  return printf("pop\n");
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  const NvtxExportTableCallbacks* callbacks = get_table(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table;
  unsigned size;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create;
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
