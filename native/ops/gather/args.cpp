#include "ops/gather/args.h"

#include "api/entry.h"
#include "api/fields.h"
#include "api/latent_fields.h"
#include "ops/attention/args.h"
#include "ops/attention/common/constraints.h"

namespace fatattn {
namespace {

constexpr int64_t kMostEntries = 1 << 24;

// [T, ...] as [T, 1, ...].
void make_lone_queries(fatattn_tensor& array) {
  if (!array.type || array.rank < 1 || array.rank >= FATATTN_MAX_RANK) return;
  for (int64_t* values : {array.shape, array.strides})
    std::copy_backward(values + 1, values + array.rank, values + array.rank + 1);
  array.shape[1] = 1;
  ++array.rank;
}

class GatherReader {
 public:
  GatherReader(const fatattn_mla_args& args, Purpose purpose) : args_(args), purpose_(purpose) {}

  GatherProblem read() {
    problem_.has_lists = args_.indices.type;
    check_pairs();
    if (problem_.has_lists && args_.q.rank == 3 && !args_.cu_seqlens_q.type) {
      for (fatattn_tensor* array :
           {&args_.q, &args_.q_rope, &args_.out, &args_.lse, &args_.max_scores, &args_.keys_lse,
            &args_.indices, &args_.extra_indices})
        make_lone_queries(*array);
    }
    auto& [first, second] = problem_.sources;
    first.pool =
        read_pool(tensor("cache", args_.cache), args_.cache_format, tensor("k_rope", args_.k_rope));
    read_attention_fields();
    if (!problem_.fits_32_bits() || double(problem_.max_queries) *
                                            double(problem_.cu_seqlens_q ? 1 : problem_.batch) *
                                            fk::max(problem_.heads, 1) >=
                                        0x1p30) {
      bad_value(
          "this call is too large: with lists or an fp8 cache, a batch, a page and a request's "
          "keys must be under 2^28, and queries times heads under 2^30");
    }
    problem_.row_heads = Divisor(fk::max(problem_.heads, 1));
    problem_.request_queries = Divisor(int32_t(fk::max<int64_t>(problem_.max_queries, 1)));
    if (problem_.has_lists) {
      read_list(first, tensor("indices", args_.indices), tensor("index_lens", args_.index_lens));
    } else {
      first.page_size = endless_page_size(problem_);
      first.entries = problem_.page_table.data;
      first.request_stride = problem_.page_table.row_stride;
      first.entry_stride = problem_.page_table.stride;
    }
    second = first;
    second.top = 0;
    second.lengths = {};
    if (args_.extra_cache.type) read_extra(second);
    const Tensor q = tensor("q", args_.q);
    problem_.max_scores = read_row_values(tensor("max_scores", args_.max_scores), q);
    problem_.keys_lse = read_row_values(tensor("keys_lse", args_.keys_lse), q);
    problem_.has_max_scores = args_.max_scores.type;
    problem_.has_statistics = args_.max_scores.type || args_.keys_lse.type;
    return problem_;
  }

 private:
  Tensor tensor(const char* name, const fatattn_tensor& raw) const { return {name, raw, purpose_}; }

  void check_pairs() const {
    const auto needs = [](const char* name, const fatattn_tensor& given, const char* other_name,
                          const fatattn_tensor& other) {
      if (given.type && !other.type) bad_value(name, " is given without ", other_name);
    };
    needs("index_lens", args_.index_lens, "indices", args_.indices);
    needs("extra_cache", args_.extra_cache, "indices", args_.indices);
    needs("extra_cache", args_.extra_cache, "extra_indices", args_.extra_indices);
    needs("extra_indices", args_.extra_indices, "extra_cache", args_.extra_cache);
    needs("extra_index_lens", args_.extra_index_lens, "extra_indices", args_.extra_indices);
    needs("k_rope", args_.k_rope, "q_rope", args_.q_rope);
    if (problem_.has_lists && (args_.page_table.type || args_.kv_lens.type)) {
      bad_value("indices and ", args_.page_table.type ? "page_table" : "kv_lens",
                " cannot both be given: a list holds slots, and index_lens ends it");
    }
    if (args_.extra_cache.type && args_.k_rope.type)
      bad_value(
          "extra_cache and k_rope cannot both be given; join the rope channels to the others");
  }

  // Dense mla's reader does the rest, over arrays that only have the cache's shape.
  void read_attention_fields() {
    const LatentPool& pool = problem_.pool();
    const Tensor q = tensor("q", args_.q), q_rope = tensor("q_rope", args_.q_rope);
    const int64_t dim = q.required().expect_float().row_layout().channels;
    const int64_t rope = q_rope ? q_rope.expect_float().row_layout().channels : 0;
    if (pool.format == Type::kDsIndex)
      bad_value("cache_format is fp8_ds_index, which only select_keys reads");
    if (q_rope && !args_.k_rope.type && pool.format != Type::kDsMla) {
      bad_value(
          "q_rope is given without k_rope; only a cache in fp8_ds_mla keeps its rope channels "
          "apart by itself");
    }
    if (dim + rope != pool.channels || (args_.k_rope.type && dim != pool.head_channels)) {
      bad_value("cache has ",
                args_.k_rope.type ? concat(pool.head_channels, " channels and k_rope ",
                                           pool.channels - pool.head_channels)
                                  : concat(pool.channels, " channels"),
                ", but q has ", dim, q_rope ? concat(" and q_rope ", rope) : "");
    }

    fatattn_mla_args plain = args_;
    plain.present &= ~uint32_t{FATATTN_HAS_CACHE_SCALE};
    plain.cache = {args_.q.data, args_.q.type, 3, {pool.pages, pool.page_size, dim}, {}};
    if (problem_.has_lists) {
      plain.cache.shape[0] = fk::max<int64_t>(
          args_.cu_seqlens_q.type ? args_.cu_seqlens_q.shape[0] - 1 : q.size(0), 0);
      plain.cache.shape[1] = 0;
    }
    if (!plain.cache.data && purpose_ == Purpose::kRun) plain.cache.data = &plain;
    if (q_rope) (plain.k_rope = plain.cache).shape[2] = rope;
    static_cast<AttentionProblem&>(problem_) = read_mla(plain, purpose_);
    problem_.k.data = problem_.v.data = problem_.k_rope.data = nullptr;
    problem_.k_scale = read_cache_scale(pool.format, args_.present, args_.cache_scale,
                                        tensor("cache_scale", args_.cache_scales));
  }

  void read_list(KeySource& source, const Tensor& indices, const Tensor& lengths) const {
    const bool is_packed = bool(problem_.cu_seqlens_q);
    const char* axes = is_packed ? "[T, top]" : "[B, Sq, top]";
    const int64_t top =
        indices.expect_type(Type::kI32).expect_rank(is_packed ? 2 : 3, axes).size(-1);
    const int64_t shape[] = {problem_.batch, problem_.max_queries, top};
    indices.expect_shape(shape + is_packed, 3 - is_packed, axes);
    if (top > kMostEntries)
      bad_value(indices.name(), " has lists of ", top, " entries; the limit is 2^24");
    const LatentPool& pool = source.pool;
    if (pool.page_size > 1 << 30)
      bad_value("a page has ", pool.page_size, " tokens; with lists, the limit is 2^30");
    source.page_size = Divisor(int32_t(fk::max<int64_t>(pool.page_size, 1)));
    source.slots = uint32_t(fk::min(pool.pages * pool.page_size, int64_t{1} << 31));
    source.top = int32_t(top);
    source.entries = indices.data();
    source.request_stride = is_packed ? 0 : indices.stride(0);
    source.token_stride = indices.stride(-2);
    source.entry_stride = indices.stride(-1);
    source.lengths = read_lengths(lengths, problem_.batch, problem_.max_queries, is_packed).values;
  }

  void read_extra(KeySource& source) const {
    const Tensor cache = tensor("extra_cache", args_.extra_cache);
    if (!args_.cache_format) cache.expect_type(problem_.pool().format, ", like cache");
    source.pool = read_pool(cache, args_.cache_format);
    if (source.pool.channels != problem_.pool().channels) {
      bad_value("extra_cache has ", source.pool.channels, " channels, but cache has ",
                problem_.pool().channels);
    }
    read_list(source, tensor("extra_indices", args_.extra_indices),
              tensor("extra_index_lens", args_.extra_index_lens));
  }

  fatattn_mla_args args_;
  const Purpose purpose_;
  GatherProblem problem_{};
};

}  // namespace

bool needs_gathering(const fatattn_mla_args& args) {
  for (const fatattn_tensor* array :
       {&args.indices, &args.index_lens, &args.extra_cache, &args.extra_indices,
        &args.extra_index_lens, &args.cache_scales, &args.max_scores, &args.keys_lse,
        &args.sinks}) {
    if (array->type || array->data) return true;
  }
  return (args.present & FATATTN_HAS_CACHE_SCALE) || args.cache_scale != 0 ||
         (args.cache.type && !is_float(Type(args.cache.type))) ||
         (args.cache_format && args.cache_format != args.cache.type);
}

GatherProblem read_gather(const fatattn_mla_args& args, Purpose purpose) {
  return GatherReader(args, purpose).read();
}

}  // namespace fatattn
