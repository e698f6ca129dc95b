// The first read of each 64 bytes of a kernel's parameters takes 115 clocks, one after another. So
// the fields that a dealt call reads come again, close together, and the kernel reads them there.
// Most come as 32 bits, which also makes an address a third of the instructions.
#pragma once

#include "ops/attention/decode/hopper/params.h"

namespace fatattn {

// Calls `visit(field, Stored())`, with the larger fields first.
template <class Params, class Visit>
FK_HD constexpr void for_each_early_field(Params& params, Visit visit) {
  auto& [problem, split, config] = params;
  const auto whole = [&](auto&... fields) {
    (visit(fields, std::decay_t<decltype(fields)>()), ...);
  };
  const auto narrow = [&](auto&... fields) { (visit(fields, uint32_t()), ...); };
  const auto strides = [&](auto&... rows) {
    (narrow(rows.outer_stride, rows.token_stride, rows.head_stride), ...);
  };
  auto &k = problem.k, &v = problem.v;
  auto& mask = problem.mask;
  whole(problem.page_table.data, problem.kv_lens.data, problem.cu_seqlens_q.data, problem.q.data,
        k.data, v.data, k.outer_stride, v.outer_stride, mask.data, problem.out.data,
        problem.lse.data, split.partials);
  whole(config.page_size, config.row_blocks, config.group, split.min_tiles);
  visit(k.token_stride, int32_t());
  visit(v.token_stride, int32_t());
  narrow(k.head_stride, v.head_stride, problem.page_table.row_stride, problem.page_table.stride,
         problem.kv_lens.stride, problem.cu_seqlens_q.stride, mask.request_stride,
         mask.query_stride, mask.key_stride, mask.queries, mask.keys);
  strides(problem.q, problem.out, problem.lse);
  narrow(problem.max_queries, problem.max_keys, problem.pages, problem.window_left,
         problem.window_right, problem.q.layout.channels, v.layout.channels, split.min_queries,
         split.max_queries, split.planned_queries, split.slot_floats);
  whole(problem.group, problem.heads, problem.scale, problem.softcap, problem.k_scale.uniform,
        problem.v_scale.uniform, split.record_floats, config.k.row_bytes, config.v.row_bytes,
        config.k.pitch, config.v.pitch, config.stage_bytes, config.warp_bytes,
        config.queries_offset, config.rows_offset, k.layout.format, v.layout.format,
        problem.slopes.type);
  const auto tiny = [&](auto&... fields) { (visit(fields, uint8_t()), ...); };
  tiny(problem.q.layout.format, problem.out.layout.format, mask.type, problem.k_scale.type,
       problem.page_table.is_given, problem.kv_lens.is_given, problem.cu_seqlens_q.is_given,
       split.is_stream_k, config.k.is_swizzled, config.v.is_swizzled, config.has_head_arrays);
}

FK_HD constexpr int early_bytes() {
  const DecodeParams params{};
  int bytes = 0;
  for_each_early_field(params, [&](const auto&, auto stored) { bytes += sizeof stored; });
  return bytes;
}

class EarlyFields {
 public:
  static FK_HD bool can_hold(const DecodeParams& params) {
    bool fits = true;
    for_each_early_field(params, [&](auto field, auto stored) {
      using Stored = decltype(stored);
      if constexpr (std::is_same_v<decltype(field), int64_t>) fits &= field == Stored(field);
    });
    return fits;
  }

  FK_HD explicit EarlyFields(const DecodeParams& params) {
    char* at = bytes_;
    for_each_early_field(params, [&](auto field, auto stored) {
      store_as(at, decltype(stored)(field));
      at += sizeof stored;
    });
  }

  FK_HD void restore(DecodeParams& params) const {
    const char* at = bytes_;
    for_each_early_field(params, [&](auto& field, auto stored) {
      field = std::decay_t<decltype(field)>(load_as<decltype(stored)>(at));
      at += sizeof stored;
    });
  }

 private:
  alignas(8) char bytes_[early_bytes()];
};

struct PackedHopperParams {
  HopperConfig hopper;
  EarlyFields early;
  DecodeParams decode;
};

}  // namespace fatattn
