#include "api/entry.h"
#include "api/fields.h"
#include "ops/attention/args.h"

namespace fatattn {
namespace {

// [outer, token, channel] as [outer, token, 1, channel].
fatattn_tensor with_one_head(fatattn_tensor cache) {
  cache.rank = 4;
  cache.shape[3] = cache.shape[2];
  cache.strides[3] = cache.strides[2];
  cache.shape[2] = 1;
  return cache;
}

// What attention would refuse in terms of k and v is refused here in terms of the cache.
fatattn_attention_args as_attention(const fatattn_mla_args& args, Purpose purpose) {
  expect_known_bits("present", args.present, uint32_t{FATATTN_HAS_SCALE} | FATATTN_ZERO_PADDING);
  expect_known_bits("reserved", args.reserved, 0);
  if (!(args.present & FATATTN_HAS_SCALE))
    bad_value("scale is required: models differ in what it is");
  const Tensor q("q", args.q, purpose), cache("cache", args.cache, purpose);
  const bool is_packed = args.cu_seqlens_q.type;
  q.required().expect_rank(is_packed ? 3 : 4,
                           is_packed ? "[T, H, D] when cu_seqlens_q is given"
                                     : "[B, Sq, H, D], or [T, H, D] with cu_seqlens_q");
  cache.required().expect_float().expect_rank(
      3, "[pages, page_size, D] with page_table, or else [B, Sk, D]");
  expect_channels(cache, cache.row_layout(), q.size(-1), "q");
  const int64_t batch =
      is_packed ? sequence_count({"cu_seqlens_q", args.cu_seqlens_q, purpose}) : q.size(0);
  if (!args.page_table.type && cache.size(0) != batch) {
    bad_value("cache has a batch of ", cache.size(0), ", but q has ", batch,
              "; a pool of pages needs page_table");
  }
  const int64_t value_dim = args.v_dim ? args.v_dim : kLatentDim;
  if (value_dim < 1 || value_dim > cache.size(2)) {
    bad_value("v_dim is ", value_dim, "; it must be from 1 to the cache's ", cache.size(2),
              " channels");
  }

  fatattn_attention_args plain{};
  plain.q = args.q;
  plain.k = plain.v = with_one_head(args.cache);
  plain.v.shape[3] = value_dim;
  plain.out = args.out;
  plain.lse = args.lse;
  plain.sinks = args.sinks;
  plain.cu_seqlens_q = args.cu_seqlens_q;
  plain.kv_lens = args.kv_lens;
  plain.page_table = args.page_table;
  plain.max_seqlen_q = args.max_seqlen_q;
  plain.present = args.present;
  plain.causal = args.causal;
  plain.scale = args.scale;
  return plain;
}

void read_rope(const fatattn_mla_args& args, Purpose purpose, AttentionProblem& problem) {
  const Tensor q_rope("q_rope", args.q_rope, purpose), k_rope("k_rope", args.k_rope, purpose);
  if (!q_rope && !k_rope) return;
  if (!q_rope || !k_rope) {
    bad_value(q_rope ? "q_rope is given without k_rope" : "k_rope is given without q_rope",
              "; pass both, as views if need be");
  }
  const int64_t channels =
      k_rope.expect_rank(3, "the cache's shape, with the rope channels").size(2);
  k_rope.expect_type(problem.k.layout.format, ", like cache")
      .expect_shape({args.cache.shape[0], args.cache.shape[1], channels},
                    "the cache's shape, with the rope channels");
  fatattn_tensor like = args.q;
  like.shape[like.rank - 1] = channels;
  q_rope.expect_type(problem.q.layout.format, ", like q")
      .expect_shape(like.shape, like.rank, "q's shape, with k_rope's channels");
  if (channels < 1 || problem.dim() + channels > kMaxHeadDim) {
    bad_value("q has ", problem.dim(), " channels and q_rope ", channels,
              "; together they may have ", kMaxHeadDim,
              ", and q must not hold the rope channels too");
  }
  problem.q_rope = rows_of(q_rope, q_rope.row_layout());
  problem.k_rope = {k_rope.data(), k_rope.stride(0), k_rope.stride(1), 0, k_rope.row_layout()};
}

}  // namespace

AttentionProblem read_mla(const fatattn_mla_args& args, Purpose purpose) {
  AttentionProblem problem = read_attention(as_attention(args, purpose), purpose);
  problem.is_latent = true;
  read_rope(args, purpose, problem);
  return problem;
}

}  // namespace fatattn
