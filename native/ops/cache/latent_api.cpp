#include "api/index_checks.h"
#include "api/latent_fields.h"
#include "api/overlap.h"
#include "api/tierless.h"
#include "ops/cache/kernels.h"
#include "ops/cache/usage.h"

namespace fatattn {
namespace {

Rows token_rows(const Tensor& tokens) {
  return tokens ? Rows{tokens.data(), 0, tokens.stride(0), 0, tokens.row_layout()} : Rows{};
}

struct LatentAppend {
  PackingProblem packing;
  HeadValues scale;

  bool packs() const { return is_packed(packing.pool.format); }

  // A plain cache is written as append_kv writes one head.
  ConvertProblem conversions() const {
    return {conversion(packing.x, 0), conversion(packing.rope, packing.x.layout.channels)};
  }

  Conversion conversion(const Rows& from, int64_t first_channel) const {
    if (!from) return {};
    const LatentPool& pool = packing.pool;
    const LatentPool::Array& to = pool.heads;
    const int64_t offset = first_channel * to.channel_stride;
    const RowLayout layout{pool.format, pool.is_aligned && offset % 16 == 0 ? 16 : 0,
                           from.layout.channels, to.channel_stride, 0};
    return {{from.data, {0, from.token_stride}, from.layout},
            {to.data ? to.data + offset : nullptr, {0, to.token_stride, to.page_stride}, layout},
            {1, packing.tokens, 1, 1, 1},
            packing.tokens,
            packing.slots,
            pool.pages * pool.page_size,
            pool.page_size,
            scale};
  }
};

LatentAppend read_latent_append(const fatattn_append_latent_args& args, Purpose purpose) {
  expect_known_bits("present", args.present, FATATTN_HAS_CACHE_SCALE);
  expect_known_bits("reserved", args.reserved, 0);
  const Tensor x("x", args.x, purpose), rope("k_rope", args.k_rope, purpose);
  const Tensor cache("cache", args.cache, purpose), slots("slots", args.slots, purpose);
  const int64_t tokens = x.required().expect_float().expect_rank(2, "[T, D]").size(0);
  slots.required().expect_shape({tokens}, "one slot per token");
  const LatentPool pool = read_pool(cache, args.cache_format);
  cache.expect_writable();
  const int64_t rope_dim = rope ? rope.expect_float().expect_rank(2, "[T, R]").size(1) : 0;
  if (rope) rope.expect_shape({tokens, rope_dim}, "[T, R]");
  if (x.size(1) + rope_dim != pool.channels) {
    bad_value("cache has ", pool.channels, " channels in ", name_of(pool.format), ", but x has ",
              x.size(1), rope ? concat(" and k_rope ", rope_dim) : "");
  }
  if (is_packed(pool.format) && rope_dim % kVec8)
    bad_value("k_rope has ", rope_dim, " channels; a packed cache needs a multiple of 8");
  return {{token_rows(x), token_rows(rope), pool, slots.indices(), tokens},
          read_cache_scale(pool.format, args.present, args.cache_scale,
                           {"cache_scale", args.cache_scales, purpose})};
}

}  // namespace
}  // namespace fatattn

using namespace fatattn;

fatattn_status fatattn_append_latent_query(const fatattn_append_latent_args* given,
                                           fatattn_plan* plan) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const LatentAppend append = read_latent_append(args, Purpose::kQuery);
    const Call call(args.call, Purpose::kQuery);
    if (append.packs()) return report_tierless(call, kPackingCpu, append.packing, plan);
    report_tierless(call, kConvertCpu, append.conversions(), plan);
  });
}

fatattn_status fatattn_append_latent(const fatattn_append_latent_args* given) {
  return guarded([&] {
    const auto args = read_sized(given, "args");
    const LatentAppend append = read_latent_append(args, Purpose::kRun);
    const PackingProblem& packing = append.packing;
    const Call call(args.call, Purpose::kRun);
    check_scale(call, "cache_scale", append.scale, 1);
    checked_slots(call, "slots", packing.slots, packing.tokens,
                  packing.pool.pages * packing.pool.page_size);
    expect_apart({{"cache", args.cache}}, {{"x", args.x},
                                           {"k_rope", args.k_rope},
                                           {"slots", args.slots},
                                           {"cache_scale", args.cache_scales}});
    if (append.packs()) return run_tierless(call, Operation::kAppendLatent, kPackingCpu, packing);
    run_tierless(call, Operation::kAppendLatent, kConvertCpu, append.conversions());
  });
}
