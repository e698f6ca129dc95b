/* A C host on a GPU: the log callback, a short workspace, and the host time of one decode call. */
#define _POSIX_C_SOURCE 199309L
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "fatattn/fatattn.h"

#define EXPECT(condition)                                                                       \
  if (!(condition)) {                                                                           \
    fprintf(stderr, "line %d: expected %s (%s)\n", __LINE__, #condition, fatattn_last_error()); \
    exit(1);                                                                                    \
  }

/* The driver's functions, so that this builds without a CUDA toolkit. All take 64-bit integers. */
static void driver(const char* name, uint64_t a, uint64_t b, uint64_t c) {
  int (*function)(uint64_t, uint64_t, uint64_t);
  void* address = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  memcpy(&function, &address, sizeof address);
  EXPECT(address && function(a, b, c) == 0);
}

static fatattn_tensor filled(fatattn_type type, int rank, const int64_t* shape, uint32_t word) {
  fatattn_tensor tensor = {NULL, type, rank, {0}, {0}};
  int64_t bytes = type == FATATTN_BF16 ? 2 : type == FATATTN_U8 ? 1 : 4;
  for (int axis = rank - 1; axis >= 0; bytes *= shape[axis--]) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = bytes;
  }
  driver("cuMemAlloc_v2", (uintptr_t)&tensor.data, bytes, 0);
  driver("cuMemsetD32_v2", (uintptr_t)tensor.data, word, bytes / 4);
  return tensor;
}

static void count_warning(const char* message, void* count) {
  EXPECT(strstr(message, "falls back"));
  ++*(int*)count;
}

static int by_size(const void* a, const void* b) {
  return *(const double*)a > *(const double*)b ? 1 : -1;
}

static double median_microseconds(const fatattn_attention_args* args) {
  enum { kRounds = 101, kCalls = 50 };
  double samples[kRounds];
  for (int round = 0; round < kRounds; ++round) {
    struct timespec start, stop;
    driver("cuCtxSynchronize", 0, 0, 0);
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int call = 0; call < kCalls; ++call) EXPECT(fatattn_attention(args) == FATATTN_OK);
    clock_gettime(CLOCK_MONOTONIC, &stop);
    samples[round] =
        ((stop.tv_sec - start.tv_sec) * 1e6 + (stop.tv_nsec - start.tv_nsec) / 1e3) / kCalls;
  }
  qsort(samples, kRounds, sizeof samples[0], by_size);
  return samples[kRounds / 2];
}

int main(void) {
  void* context;
  driver("cuInit", 0, 0, 0);
  driver("cuDevicePrimaryCtxRetain", (uintptr_t)&context, 0, 0);
  driver("cuCtxSetCurrent", (uintptr_t)context, 0, 0);

  fatattn_attention_args args = {0};
  args.struct_size = sizeof args;
  args.call.device_type = FATATTN_DEVICE_CUDA;
  driver("cuStreamCreate", (uintptr_t)&args.call.stream, 1, 0);
  args.q = filled(FATATTN_BF16, 4, (int64_t[]){1, 1, 32, 128}, 0);
  args.out = filled(FATATTN_BF16, 4, args.q.shape, 0);
  args.k = args.v = filled(FATATTN_BF16, 4, (int64_t[]){64, 16, 8, 128}, 0);
  args.page_table = filled(FATATTN_I32, 2, (int64_t[]){1, 64}, 0);
  args.kv_lens = filled(FATATTN_I32, 1, (int64_t[]){1}, 1000);

  fatattn_plan plan = {sizeof plan, NULL, 0, 0, NULL, "", 0};
  EXPECT(fatattn_attention_query(&args, &plan) == FATATTN_OK);
  args.call.workspace = filled(FATATTN_U8, 1, (int64_t[]){plan.workspace_bytes}, 0).data;
  args.call.workspace_bytes = plan.workspace_bytes - 1;
  EXPECT(fatattn_attention(&args) == FATATTN_ERROR_VALUE &&
         strstr(fatattn_last_error(), "workspace"));
  args.call.workspace_bytes = plan.workspace_bytes;
  printf("%s: %.2f us of host time per call\n", plan.kernel, median_microseconds(&args));

  int warnings = 0;
  fatattn_set_log_callback(count_warning, &warnings);
  args.q.shape[3] = args.out.shape[3] = args.k.shape[3] = args.v.shape[3] = 100;
  EXPECT(fatattn_attention_query(&args, &plan) == FATATTN_OK);
  EXPECT(fatattn_attention(&args) == FATATTN_OK && fatattn_attention(&args) == FATATTN_OK);
  EXPECT(warnings == (plan.fallback != NULL));
  driver("cuCtxSynchronize", 0, 0, 0);

  args.call.device_ordinal = 4096;
  EXPECT(fatattn_attention(&args) == FATATTN_ERROR_DRIVER);
  return 0;
}
