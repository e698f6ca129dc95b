#include "../operation.h"
#include "gram.h"

FK_EXPORT int gram_run(const void* x, float* out, int64_t rows, int64_t columns, int device,
                       void* stream) {
  return fk::guarded([&] {
    if (rows < 0 || columns < 0) fk::bad_value("x has ", rows, " rows and ", columns, " columns");
    if (rows && (!out || (columns && !x))) fk::bad_value("x or out is null");
    fk::run(kKernels, {static_cast<const __half*>(x), out, rows, columns}, device, stream);
  });
}

FK_EXPORT const char* gram_last_error() { return fk::last_error(); }

FK_EXPORT void gram_set_log_callback(fk::LogCallback callback, void* user_data) {
  fk::set_log_callback(callback, user_data);
}
