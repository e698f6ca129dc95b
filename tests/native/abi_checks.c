/* The C ABI as a C99 host meets it, on the CPU. */
#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fatattn/fatattn.h"

#define EXPECT(condition)                                                                       \
  if (!(condition)) {                                                                           \
    fprintf(stderr, "line %d: expected %s (%s)\n", __LINE__, #condition, fatattn_last_error()); \
    exit(1);                                                                                    \
  }

/* Changes one thing in a good call, which must then fail with this in its message. */
#define EXPECT_REFUSED(change, status, words)                                          \
  {                                                                                    \
    fatattn_attention_args args = good_args();                                         \
    change;                                                                            \
    EXPECT(fatattn_attention(&args) == status && strstr(fatattn_last_error(), words)); \
    EXPECT(out[0] == kUntouched);                                                      \
  }

enum { kKeys = 3, kDim = 4 };
static const float kUntouched = -77.0f;
static float q[kDim] = {0.5f, -1, 2, 0.25f};
static float k[kKeys * kDim] = {1, 0, 0.5f, -2, 0.3f, 0.7f, -1, 1, 2, 2, 0, 0.1f};
static float v[kKeys * kDim] = {1, 2, 3, 4, -5, 6, 7, 8, 9, -10, 11, 12};
static float out[kDim];

static fatattn_tensor tokens(float* data, int64_t count) {
  fatattn_tensor tensor = {data, FATATTN_F32, 4, {1, count, 1, kDim}, {0, 4 * kDim, 0, 4}};
  return tensor;
}

static fatattn_attention_args good_args(void) {
  fatattn_attention_args args;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  args.call.device_type = FATATTN_DEVICE_CPU;
  args.q = tokens(q, 1);
  args.k = tokens(k, kKeys);
  args.v = tokens(v, kKeys);
  args.out = tokens(out, 1);
  out[0] = kUntouched;
  return args;
}

static void expect_result(double scale) {
  double total = 0, first_channel = 0;
  for (int key = 0; key < kKeys; ++key) {
    double dot = 0;
    for (int i = 0; i < kDim; ++i) dot += q[i] * k[key * kDim + i];
    total += exp(scale * dot);
    first_channel += exp(scale * dot) * v[key * kDim];
  }
  EXPECT(fabs(out[0] - first_channel / total) < 1e-5);
}

static void check_sizes(void) {
  struct {
    fatattn_attention_args args;
    uint64_t from_the_future;
  } newer = {good_args(), 0};

  newer.args.struct_size = sizeof newer;
  EXPECT(fatattn_attention(&newer.args) == FATATTN_OK);
  expect_result(0.5);
  newer.from_the_future = 1;
  EXPECT(fatattn_attention(&newer.args) == FATATTN_ERROR_VALUE);

  /* An older client's struct ends early, and whatever follows it is not read. */
  const size_t older_size = offsetof(fatattn_attention_args, lse);
  fatattn_attention_args older = good_args();
  memset((char*)&older + older_size, 0xff, sizeof older - older_size);
  older.struct_size = older_size;
  EXPECT(fatattn_attention(&older) == FATATTN_OK);
  expect_result(0.5);

  fatattn_plan plan;
  memset(&plan, 0, sizeof plan);
  plan.struct_size = offsetof(fatattn_plan, fallback);
  plan.tier = 99;
  EXPECT(fatattn_attention_query(&older, &plan) == FATATTN_OK && plan.tier == 99);
}

static void check_query(void) {
  char text[12];
  fatattn_plan plan = {sizeof plan, text, sizeof text, 1, "", "", 0};
  fatattn_attention_args args = good_args();
  args.q.data = args.k.data = args.v.data = NULL;
  memset(&args.out, 0, sizeof args.out);
  EXPECT(fatattn_attention_query(&args, &plan) == FATATTN_OK);
  EXPECT(plan.tier == FATATTN_TIER_CPU && plan.workspace_bytes == 0 && !plan.fallback);
  EXPECT(strcmp(plan.kernel, "attention_cpu") == 0 && strcmp(text, "attention: ") == 0);
  EXPECT(fatattn_attention_query(&args, NULL) == FATATTN_ERROR_VALUE);
}

static void check_refusals(void) {
  const fatattn_options bad_switch = {sizeof bad_switch, 0, 0, 0, 7, 0, 0, 0, 0};
  EXPECT_REFUSED(args.struct_size = 0, FATATTN_ERROR_VALUE, "struct_size");
  EXPECT_REFUSED(args.struct_size -= 4, FATATTN_ERROR_VALUE, "struct_size");
  EXPECT_REFUSED(args.call.device_type = 0, FATATTN_ERROR_VALUE, "device_type");
  EXPECT_REFUSED(args.call.device_type = FATATTN_DEVICE_CUDA_MODEL, FATATTN_ERROR_VALUE, "queries");
  EXPECT_REFUSED(args.call.options = &bad_switch, FATATTN_ERROR_VALUE, "options.strict is 7");
  EXPECT_REFUSED(args.k.data = NULL, FATATTN_ERROR_VALUE, "k.data is null");
  EXPECT_REFUSED(args.v.shape[1] = -3, FATATTN_ERROR_VALUE, "negative");
  EXPECT_REFUSED(args.v.shape[1] = INT64_MAX, FATATTN_ERROR_VALUE, "2^56");
  EXPECT_REFUSED(args.v.strides[1] = 6, FATATTN_ERROR_VALUE, "multiples of 4");
  EXPECT_REFUSED(args.q.rank = 99, FATATTN_ERROR_VALUE, "99 axes");
  EXPECT_REFUSED(args.q.type = 1234, FATATTN_ERROR_TYPE, "q.type is 1234");
  EXPECT_REFUSED(args.k_format = -1, FATATTN_ERROR_VALUE, "k_format is -1");
  EXPECT_REFUSED(args.scale = 2, FATATTN_ERROR_VALUE, "presence bit");
  EXPECT_REFUSED(args.present = 1u << 31, FATATTN_ERROR_VALUE, "present");
  EXPECT_REFUSED(memset(&args.out, 0, sizeof args.out), FATATTN_ERROR_VALUE, "out is required");

  EXPECT(fatattn_attention(NULL) && fatattn_append_kv(NULL) && fatattn_quantize(NULL));
  EXPECT(fatattn_dequantize(NULL) && fatattn_merge(NULL) && fatattn_info(NULL));
}

/* From no state and with no decay, one token gives scale * beta * (k . q) * v. */
static void check_kda(void) {
  float zeros[kDim] = {0}, beta = 0.5f;
  fatattn_kda_args args;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  args.call.device_type = FATATTN_DEVICE_CPU;
  args.q = tokens(q, 1);
  args.k = tokens(k, 1);
  args.v = tokens(v, 1);
  args.g = tokens(zeros, 1);
  args.beta = (fatattn_tensor){&beta, FATATTN_F32, 3, {1, 1, 1}, {0, 0, 0}};
  args.out = tokens(out, 1);
  EXPECT(fatattn_kda(&args) == FATATTN_OK && fabs(out[2] - 0.75) < 1e-6);
  args.lower_bound = -5;
  EXPECT(fatattn_kda(&args) == FATATTN_ERROR_VALUE && strstr(fatattn_last_error(), "presence bit"));
  EXPECT(fatattn_kda(NULL) && fatattn_kda_query(&args, NULL));
}

/* Two keys of zeros and twos, with a scale of zero, give ones. */
static void check_mla(void) {
  float cache[2 * kDim] = {0, 0, 0, 0, 2, 2, 2, 2};
  fatattn_mla_args args;
  memset(&args, 0, sizeof args);
  args.struct_size = sizeof args;
  args.call.device_type = FATATTN_DEVICE_CPU;
  args.q = tokens(q, 1);
  args.cache = (fatattn_tensor){cache, FATATTN_F32, 3, {1, 2, kDim}, {0, 4 * kDim, 4}};
  args.out = tokens(out, 1);
  args.v_dim = kDim;
  EXPECT(fatattn_mla(&args) == FATATTN_ERROR_VALUE && strstr(fatattn_last_error(), "scale"));
  args.present = FATATTN_HAS_SCALE;
  EXPECT(fatattn_mla(&args) == FATATTN_OK && out[3] == 1);
  EXPECT(fatattn_mla(NULL) && fatattn_mla_query(&args, NULL));
}

static void check_call_log(void) {
  const fatattn_attention_args args = good_args();
  fatattn_call_log* log = NULL;
  const char *table = NULL, *json = NULL;
  EXPECT(fatattn_call_log_open(&log) == FATATTN_OK && fatattn_attention(&args) == FATATTN_OK);
  EXPECT(fatattn_call_log_read(log, &table, NULL) == FATATTN_OK && strstr(table, "attention_cpu"));
  EXPECT(fatattn_call_log_read(log, NULL, &json) == FATATTN_OK && strstr(json, "\"calls\""));
  fatattn_call_log_close(log);
  fatattn_call_log_close(NULL);
  EXPECT(fatattn_call_log_open(NULL) && fatattn_call_log_read(NULL, &table, &json));
}

int main(void) {
  fatattn_attention_args args = good_args();
  args.present = FATATTN_HAS_SCALE; /* a scale of zero is a value */
  EXPECT(fatattn_attention(&args) == FATATTN_OK);
  expect_result(0);

  check_sizes();
  check_query();
  check_refusals();
  check_kda();
  check_mla();
  check_call_log();
  EXPECT(strcmp(fatattn_version(), "") != 0);
  EXPECT(fatattn_row_bytes(FATATTN_Q4_0, 128) == 72 && fatattn_row_bytes(FATATTN_Q4_0, 40) == -1);
  return 0;
}
