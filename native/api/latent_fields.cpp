#include "api/latent_fields.h"

#include <utility>

#include "api/fields.h"

namespace fatattn {
namespace {

constexpr int kValueChannels = 512;  // of a joined row; the tuned kernels copy the rest apart

LatentPool::Array array_of(const Tensor& tensor) {
  return {tensor.data(), tensor.stride(0), tensor.stride(1), tensor.stride(2)};
}

// As a number, because a query may give null.
char* advanced(char* data, int64_t bytes) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(data) + bytes);
}

void read_packed(const Tensor& cache, LatentPool& pool) {
  const PackedFormat packed = packed_format(pool.format);
  if (element_bytes(cache.type()) != 1 || cache.type() == Type::kBool) {
    fail(Status::kType, cache.name(), " is ", name_of(cache.type()), ", but ", name_of(pool.format),
         " is held in uint8");
  }
  cache.expect_shape({pool.pages, pool.page_size, packed.bytes()}, name_of(pool.format));
  pool.heads = array_of(cache);
  const bool has_tokens = pool.pages && pool.page_size;
  if (has_tokens && (cache.stride(2) != 1 || (packed.has_tails_apart && pool.page_size > 1 &&
                                              cache.stride(1) != packed.bytes()))) {
    bad_value(cache.name(), " holds ", name_of(pool.format),
              ", so each page must be contiguous; it cannot be sliced by token");
  }
  if (packed.has_tails_apart) pool.heads.token_stride = packed.head_bytes;
  pool.tails = pool.heads;
  if (packed.has_tails_apart) pool.tails.token_stride = packed.tail_bytes;
  pool.tails.data =
      advanced(cache.data(), packed.head_bytes * (packed.has_tails_apart ? pool.page_size : 1));
  pool.channels = pool.head_channels = packed.channels;

  const uint64_t address_bits =
      reinterpret_cast<uintptr_t>(cache.data()) | pool.heads.page_stride | pool.heads.token_stride;
  if (has_tokens && address_bits % 4) {
    bad_value(cache.name(), " holds ", name_of(pool.format),
              ", so its address and strides must be multiples of 4");
  }
  pool.is_aligned = !has_tokens || address_bits % 16 == 0;
}

void read_plain(const Tensor& cache, fatattn_type format, const Tensor& rope, LatentPool& pool) {
  if (!is_float(pool.format) && pool.format != Type::kE4m3) {
    fail(Status::kType, format ? "cache_format" : cache.name(), " is ", name_of(pool.format),
         "; it must be fp16, bf16, fp32 or fp8_e4m3, or uint8 with a packed cache_format such as "
         "fp8_ds_mla");
  }
  pool.is_aligned = cache.row_layout(format, "cache_format").alignment >= 16;
  check_head_size(cache, cache.size(2), 1 << 20);
  pool.channels = int32_t(cache.size(2));
  pool.head_channels = rope ? pool.channels : fk::min(pool.channels, kValueChannels);
  pool.tails = pool.heads = array_of(cache);
  pool.tails.data = advanced(cache.data(), pool.head_channels * cache.stride(2));
  if (!rope) return;
  constexpr char kAxes[] = "the cache's shape, with the rope channels";
  rope.expect_rank(3, kAxes)
      .expect_type(cache.type(), ", like cache")
      .expect_shape({pool.pages, pool.page_size, rope.size(2)}, kAxes);
  check_head_size(rope, rope.size(2), 1 << 20);
  pool.is_aligned &= rope.row_layout(format, "cache_format").alignment >= 16;
  pool.channels += int32_t(rope.size(2));
  pool.tails = array_of(rope);
}

}  // namespace

LatentPool read_pool(const Tensor& cache, fatattn_type format, const Tensor& rope) {
  cache.required().expect_rank(3, "[pages, page_size, D]");
  LatentPool pool{};
  pool.pages = cache.size(0);
  pool.page_size = cache.size(1);
  pool.format = format ? Type(format) : cache.type();
  if (!is_packed(pool.format)) {
    read_plain(cache, format, rope, pool);
  } else if (rope) {
    bad_value("k_rope is given, but a cache in ", name_of(pool.format), " holds those channels");
  } else {
    read_packed(cache, pool);
  }
  return pool;
}

LatentPool read_pool(const Tensor& cache, fatattn_type format) {
  const fatattn_tensor none{};
  return read_pool(cache, format, {"", none, Purpose::kQuery});
}

HeadValues read_cache_scale(Type format, uint32_t present, float number, const Tensor& array) {
  const bool has_number = present & FATATTN_HAS_CACHE_SCALE;
  if (is_packed(format) && (has_number || array))
    bad_value("cache_scale is given, but a cache in ", name_of(format), " holds its own scales");
  return read_scale("cache_scale", has_number, number, array, 1);
}

QueryLengths read_lengths(const Tensor& lengths, int64_t batch, int64_t tokens, bool is_packed) {
  if (!lengths) return {};
  const auto has_shape = [&](int rank, int64_t first, int64_t second = 0) {
    return lengths.rank() == rank && lengths.size(0) == first &&
           (rank == 1 || lengths.size(1) == second);
  };
  const bool is_per_request = has_shape(1, batch);
  if (!is_per_request && !(is_packed ? has_shape(1, tokens) || has_shape(2, tokens, 1)
                                     : has_shape(2, batch, tokens))) {
    bad_value(lengths.name(), " has shape ", lengths.shape_text(), "; it must be [", batch,
              "], with one length for each request, or [", is_packed ? tokens : batch, ", ",
              is_packed ? 1 : tokens, "], with one for each query");
  }
  Indices values = lengths.indices();
  if (is_per_request) {
    values.row_stride = std::exchange(values.stride, 0);
  } else if (is_packed) {
    values.row_stride = 0;
    values.stride = lengths.stride(0);
  }
  return {values, !is_per_request};
}

}  // namespace fatattn
