#include "ops/attention/args.h"

#include "api/entry.h"
#include "api/fields.h"

namespace fatattn {
namespace {

class Reader {
 public:
  Reader(const fatattn_attention_args& args, Purpose purpose) : args_(args), purpose_(purpose) {}

  AttentionProblem read() {
    expect_known_bits("present", args_.present,
                      (2 * FATATTN_HAS_V_SCALE - 1) | FATATTN_ZERO_PADDING);
    const Tensor q = tensor("q", args_.q), k = tensor("k", args_.k), v = tensor("v", args_.v);
    read_queries(q.required());
    read_caches(k.required(), v.required());
    read_key_layout(k);
    read_mask();
    read_scores();
    read_outputs(q);
    return problem_;
  }

 private:
  Tensor tensor(const char* name, const fatattn_tensor& raw) const { return {name, raw, purpose_}; }
  bool has(uint32_t bit) const { return args_.present & bit; }
  bool keys_vary() const { return problem_.cu_seqlens_k || problem_.kv_lens; }
  bool max_seqlen_k_is_length() const {
    return problem_.page_table && !problem_.kv_lens && args_.max_seqlen_k;
  }

  void read_queries(const Tensor& q) {
    q.expect_float();
    if (const Tensor offsets = tensor("cu_seqlens_q", args_.cu_seqlens_q)) {
      q.expect_rank(3, "[T, H, D] when cu_seqlens_q is given");
      problem_.batch = sequence_count(offsets);
      problem_.cu_seqlens_q = offsets.indices();
      problem_.packed_queries = q.size(0);
    } else {
      q.expect_rank(4, "[B, Sq, H, D], or [T, H, D] with cu_seqlens_q");
      problem_.batch = q.size(0);
    }
    problem_.max_queries = q.size(-3);
    problem_.likely_queries = likely_length("max_seqlen_q", args_.max_seqlen_q,
                                            !problem_.cu_seqlens_q, problem_.max_queries);
    problem_.zeroes_padding = problem_.cu_seqlens_q && has(FATATTN_ZERO_PADDING);
    check_head_size(q, q.size(-1), kMaxHeadDim);
    if (q.size(-2) > kMaxHeads) bad_value("q has ", q.size(-2), " heads; the limit is ", kMaxHeads);
    problem_.heads = int32_t(q.size(-2));
    problem_.q = rows_of(q, q.row_layout());
  }

  void read_caches(const Tensor& k, const Tensor& v) {
    const bool is_packed = args_.cu_seqlens_k.type != 0;
    if (is_packed && args_.page_table.type) {
      bad_value("cu_seqlens_k and page_table cannot both be given; with pages, pass kv_lens");
    }
    const char* axes = is_packed ? "[T, Hkv, D] when cu_seqlens_k is given"
                       : args_.page_table.type
                           ? "[pages, page_size, Hkv, D] with page_table"
                           : "[B, Sk, Hkv, D], or [T, Hkv, D] with cu_seqlens_k";
    k.expect_rank(is_packed ? 3 : 4, axes);
    v.expect_rank(k.rank(), axes);
    for (int axis = 0; axis + 1 < k.rank(); ++axis) {
      if (k.size(axis) == v.size(axis)) continue;
      bad_value("k has shape ", k.shape_text(), " and v has shape ", v.shape_text(),
                "; only their last axes may differ");
    }
    const int64_t kv_heads = k.size(-2);
    if (kv_heads < 1 || kv_heads > kMaxHeads || problem_.heads % kv_heads) {
      bad_value("q has ", problem_.heads, " heads, which is not a multiple of k's ", kv_heads,
                "; the layout is [..., tokens, heads, channels]");
    }
    problem_.kv_heads = int32_t(kv_heads);
    problem_.group = problem_.heads / problem_.kv_heads;
    problem_.k = rows_of(k, k.row_layout(args_.k_format, "k_format"));
    problem_.v = rows_of(v, v.row_layout(args_.v_format, "v_format"));
    expect_channels(k, problem_.k.layout, problem_.dim(), "q");
    check_head_size(v, problem_.v.layout.channels, kMaxHeadDim);
    problem_.k_scale = read_scale("k_scale", has(FATATTN_HAS_K_SCALE), args_.k_scale,
                                  tensor("k_scale", args_.k_scales), kv_heads);
    problem_.v_scale = read_scale("v_scale", has(FATATTN_HAS_V_SCALE), args_.v_scale,
                                  tensor("v_scale", args_.v_scales), kv_heads);
  }

  void read_key_layout(const Tensor& k) {
    const int64_t batch = problem_.batch;
    if (const Tensor offsets = tensor("cu_seqlens_k", args_.cu_seqlens_k)) {
      problem_.cu_seqlens_k = offsets.expect_shape({batch + 1}, "[B + 1]").indices();
      problem_.max_keys = problem_.packed_keys = k.size(0);
    } else if (const Tensor table = tensor("page_table", args_.page_table)) {
      table.expect_rank(2, "[B, max_pages]").expect_shape({batch, table.size(1)}, "[B, max_pages]");
      problem_.page_table = table.indices();
      problem_.pages = k.size(0);
      problem_.page_size = k.size(1);
      const double capacity = double(table.size(1)) * double(problem_.page_size);
      if (capacity > 0x1p56) bad_value("page_table has room for ", capacity, " keys, past 2^56");
      problem_.max_keys = problem_.pages ? table.size(1) * problem_.page_size : 0;
    } else {
      if (k.size(0) != batch) {
        bad_value("k has a batch of ", k.size(0), ", but q has ", batch,
                  "; a pool of pages needs page_table");
      }
      problem_.max_keys = k.size(1);
    }
    if (const Tensor lengths = tensor("kv_lens", args_.kv_lens)) {
      problem_.kv_lens = lengths.expect_shape({batch}, "[B]").indices();
    }
    problem_.likely_keys =
        likely_length("max_seqlen_k", args_.max_seqlen_k, !keys_vary() && !max_seqlen_k_is_length(),
                      problem_.max_keys);
    if (max_seqlen_k_is_length()) problem_.max_keys = problem_.likely_keys;
  }

  void read_mask() {
    const Tensor mask = tensor("mask", args_.mask);
    if (!mask) return;
    if (mask.type() != Type::kBool && !is_float(mask.type())) {
      fail(Status::kType, "mask is ", name_of(mask.type()),
           "; it must be bool, fp16, bf16 or fp32");
    }
    const int64_t full[] = {problem_.batch, problem_.heads, problem_.max_queries,
                            problem_.max_keys};
    // Where lengths vary, only the device can know whether the mask is large enough.
    const bool varies[] = {false, false, bool(problem_.cu_seqlens_q), keys_vary()};
    int64_t strides[4] = {}, covered[] = {full[0], full[1], full[2], full[3]};
    bool broadcasts = mask.rank() <= 4;
    for (int axis = fk::max(4 - mask.rank(), 0); axis < 4; ++axis) {
      const int64_t size = mask.size(axis - 4);
      strides[axis] = mask.stride(axis - 4);
      if (size == 1) continue;
      covered[axis] = fk::min(size, full[axis]);
      broadcasts &= varies[axis] || size == full[axis] ||
                    (axis == 3 && max_seqlen_k_is_length() && size > full[axis]);
    }
    if (!broadcasts) {
      bad_value("mask has shape ", mask.shape_text(), ", which does not broadcast to [", full[0],
                ", ", full[1], ", ", full[2], ", ", full[3], "]: [B, H, Sq, Sk]");
    }
    if (!covered[3]) covered[2] = 0;
    problem_.mask = {mask.data(), strides[0], strides[1], strides[2],
                     strides[3],  covered[2], covered[3], mask.type()};
    problem_.likely_queries = fk::min(problem_.likely_queries, fk::max<int64_t>(covered[2], 1));
    problem_.likely_keys = fk::min(problem_.likely_keys, covered[3]);
  }

  int64_t window_side(const char* name, uint32_t bit, int64_t side) const {
    if (!has(bit) && side != 0) bad_value(name, " is set, but its presence bit is not");
    if (side < 0)
      bad_value(name, " is ", side, "; a side cannot be negative. Omit it to leave it open");
    const int64_t open = fk::max(problem_.max_keys, problem_.max_queries);
    return has(bit) ? fk::min(side, open) : open;
  }

  void read_scores() {
    problem_.window_left = window_side("window_left", FATATTN_HAS_WINDOW_LEFT, args_.window_left);
    problem_.window_right =
        window_side("window_right", FATATTN_HAS_WINDOW_RIGHT, args_.window_right);
    if (read_flag("causal", args_.causal)) problem_.window_right = 0;

    problem_.scale = read_number("scale", has(FATATTN_HAS_SCALE), args_.scale,
                                 float(1 / std::sqrt(problem_.dim())));
    if (args_.softcap != 0 && !(std::isnormal(args_.softcap) && args_.softcap > 0)) {
      bad_value("softcap is ", args_.softcap, "; it must be positive and finite");
    }
    problem_.softcap = args_.softcap;
    problem_.inverse_softcap = args_.softcap == 0 ? 0 : 1 / args_.softcap;

    problem_.sinks.uniform = -kInfinity;
    if (const Tensor sinks = tensor("sinks", args_.sinks)) {
      sinks.expect_float().expect_shape({problem_.heads}, "[H]");
      problem_.sinks = {sinks.data(), 0, sinks.stride(0), sinks.type(), 0};
    }
    if (const Tensor slopes = tensor("alibi_slopes", args_.alibi_slopes)) {
      const bool per_request = slopes.expect_float().rank() == 2;
      if (per_request) {
        slopes.expect_shape({problem_.batch, problem_.heads}, "[B, H], or else [H]");
      } else {
        slopes.expect_shape({problem_.heads}, "[H], or else [B, H]");
      }
      problem_.slopes = {slopes.data(), per_request ? slopes.stride(0) : 0, slopes.stride(-1),
                         slopes.type(), 0};
    }
  }

  void read_outputs(const Tensor& q) {
    int64_t shape[4];
    for (int axis = 0; axis < q.rank(); ++axis) shape[axis] = q.size(axis);
    shape[q.rank() - 1] = problem_.value_dim();

    const Tensor out = tensor("out", args_.out);
    if (purpose_ == Purpose::kRun) out.required();
    if (out) {
      out.expect_type(q.type(), ", like q")
          .expect_shape(shape, q.rank(), "q's shape, with v's head size")
          .expect_writable();
      problem_.out = rows_of(out, out.row_layout());
    }
    problem_.lse = read_row_values(tensor("lse", args_.lse), q);
  }

  const fatattn_attention_args& args_;
  const Purpose purpose_;
  AttentionProblem problem_{};
};

}  // namespace

Rows read_row_values(const Tensor& values, const Tensor& q) {
  if (!values) return {};
  const int64_t shape[] = {q.size(0), q.size(1), q.size(2)};
  values.expect_type(Type::kF32)
      .expect_shape(shape, q.rank() - 1, "q's shape without its last axis")
      .expect_writable();
  return {values.data(),
          values.rank() == 3 ? values.stride(0) : 0,
          values.stride(-2),
          values.stride(-1),
          {}};
}

AttentionProblem read_attention(const fatattn_attention_args& args, Purpose purpose) {
  return Reader(args, purpose).read();
}

}  // namespace fatattn
