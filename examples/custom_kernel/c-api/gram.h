#ifndef GRAM_API_H
#define GRAM_API_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Queues out = x x^T on a cudaStream_t of a GPU. Both are contiguous: x is fp16 [rows, columns],
 * and out is [rows, rows]. It gives zero, or else gram_last_error() says what was wrong. */
int gram_run(const void* x, float* out, int64_t rows, int64_t columns, int device, void* stream);
const char* gram_last_error(void);

/* Receives one warning for each cause of a fallback to the slower kernel. */
void gram_set_log_callback(void (*callback)(const char* message, void* user_data), void* user_data);

#ifdef __cplusplus
}
#endif

#endif
