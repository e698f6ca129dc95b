/* One request's decode step over a bf16 cache, and the answer that it should give. */
#include <fatattn/fatattn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kHeads = 8, kKvHeads = 2, kDim = 64, kCapacity = 512 };

typedef struct {
  float q[kHeads][kDim], out[kHeads][kDim];
  uint16_t k[kCapacity][kKvHeads][kDim], v[kCapacity][kKvHeads][kDim];
  int32_t length;
} Step;

static void check(fatattn_status status) {
  if (status == FATATTN_OK) return;
  fprintf(stderr, "fatattn: %s\n", fatattn_last_error());
  exit(1);
}

static fatattn_tensor tokens(void* data, fatattn_type type, int64_t count, int64_t heads) {
  const int64_t row = fatattn_row_bytes(type, kDim);
  return (fatattn_tensor){
      data, type, 4, {1, count, heads, kDim}, {0, heads * row, row, row / kDim}};
}

/* `step` may be on the CPU or on a GPU: only its addresses are taken. */
static fatattn_attention_args describe(Step* step, int32_t device_type) {
  fatattn_attention_args args = {0};
  args.struct_size = sizeof args;
  args.call.device_type = device_type;
  args.q = tokens(step->q, FATATTN_F32, 1, kHeads);
  args.k = tokens(step->k, FATATTN_BF16, kCapacity, kKvHeads);
  args.v = tokens(step->v, FATATTN_BF16, kCapacity, kKvHeads);
  args.out = tokens(step->out, FATATTN_F32, 1, kHeads);
  args.kv_lens = (fatattn_tensor){&step->length, FATATTN_I32, 1, {1}, {4}};
  return args;
}

static float random_value(void) { return 4.0f * rand() / (float)RAND_MAX - 2; }

/* bf16 is the upper half of a float. */
static uint16_t narrow(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits >> 16;
}

static float widen(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static void fill(Step* step, int32_t length) {
  step->length = length;
  for (int i = 0; i < kDim; ++i) {
    for (int head = 0; head < kHeads; ++head) {
      step->q[head][i] = random_value();
      step->out[head][i] = NAN;
    }
    for (int row = 0; row < kCapacity * kKvHeads; ++row) {
      step->k[row / kKvHeads][row % kKvHeads][i] = narrow(random_value());
      step->v[row / kKvHeads][row % kKvHeads][i] = narrow(random_value());
    }
  }
}

static int is_right(const Step* step) {
  for (int head = 0; head < kHeads; ++head) {
    const int kv_head = head / (kHeads / kKvHeads);
    double total = 0, sums[kDim] = {0};
    for (int key = 0; key < step->length; ++key) {
      double dot = 0;
      for (int i = 0; i < kDim; ++i) dot += step->q[head][i] * widen(step->k[key][kv_head][i]);
      const double weight = exp(dot / sqrt(kDim));
      total += weight;
      for (int i = 0; i < kDim; ++i) sums[i] += weight * widen(step->v[key][kv_head][i]);
    }
    for (int i = 0; i < kDim; ++i) {
      if (!(fabs(step->out[head][i] - sums[i] / total) < 0.01)) return 0;
    }
  }
  return 1;
}
