// Arguments that mla, append_latent and select_keys read in the same way.
#pragma once

#include "api/tensor.h"
#include "common/latent_pool.h"

namespace fatattn {

// `format` may be zero for the array's own type. `rope` need not be given.
LatentPool read_pool(const Tensor& cache, fatattn_type format, const Tensor& rope);
LatentPool read_pool(const Tensor& cache, fatattn_type format);

HeadValues read_cache_scale(Type format, uint32_t present, float number, const Tensor& array);

// Lengths by [request, token], whether there is one for each request or for each query.
struct QueryLengths {
  Indices values;
  bool are_per_query;
};

// `tokens` is Sq, or T if they are packed.
QueryLengths read_lengths(const Tensor& lengths, int64_t batch, int64_t tokens, bool is_packed);

}  // namespace fatattn
